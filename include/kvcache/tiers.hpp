#pragma once

// Host memory, disk and saved sequences. Needs the CMake target kvcache::tiers, for OpenSSL and xxHash.
// A server is in kvcache/tier/remote_store.hpp, and CUDA's part in kvcache/tier/cuda.cuh.

// IWYU pragma: begin_exports
#include "kvcache/tier/disk_store.hpp"
#include "kvcache/tier/host_store.hpp"
#include "kvcache/tier/saved_sequence.hpp"
#include "kvcache/tier/tiers.hpp"
// IWYU pragma: end_exports
