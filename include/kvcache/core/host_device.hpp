#pragma once

/// Marks a function that both host code and CUDA kernels may call. Put it on the functions of a
/// storage format or a table locator of your own.
#ifdef __CUDACC__
#define KVCACHE_HOST_DEVICE __host__ __device__
#else
#define KVCACHE_HOST_DEVICE
#endif
