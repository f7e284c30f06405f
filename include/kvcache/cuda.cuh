#pragma once

// Everything in kvcache.hpp, and the CUDA back end with its kernels. Needs the CUDA Toolkit.

// IWYU pragma: begin_exports
#include "kvcache/cuda/attend.cuh"
#include "kvcache/cuda/cuda_backend.cuh"
#include "kvcache/cuda/gather.cuh"
#include "kvcache/cuda/index.cuh"
#include "kvcache/cuda/move_drafts.cuh"
#include "kvcache/cuda/state.cuh"
#include "kvcache/cuda/write.cuh"
#include "kvcache/kvcache.hpp"
// IWYU pragma: end_exports
