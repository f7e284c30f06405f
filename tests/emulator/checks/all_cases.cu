// One translation unit, so that nvcc reads Catch2 once.

#include "emulator/checks/arithmetic.cuh"
#include "emulator/checks/cooperation.cuh"
#include "emulator/checks/matrices.cuh"
#include "emulator/checks/runtime.cuh"
