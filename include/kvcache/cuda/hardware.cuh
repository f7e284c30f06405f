#pragma once

// An older path, which keeps working. Nothing in the header is for use outside the library.

#include "kvcache/cuda/detail/hardware.cuh"
