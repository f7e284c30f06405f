#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <string>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cuda/runtime.cuh"

namespace kvcache::detail::cuda {

#if CUDART_VERSION >= 12050

/// The driver's calls for virtual memory. The runtime finds them, so nothing links to the driver's library.
struct virtual_memory_calls {
  template <class Function>
  [[nodiscard]] static Function* find(const char* name) {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion(name, &found, 12020, cudaEnableDefault, nullptr),
          "slower memory needs a driver for CUDA 12.2 or later");
    if (found == nullptr) check(cudaErrorSymbolNotFound, name);
    return reinterpret_cast<Function*>(found);
  }

  decltype(cuMemGetAllocationGranularity)* granularity =
      find<decltype(cuMemGetAllocationGranularity)>("cuMemGetAllocationGranularity");
  decltype(cuMemAddressReserve)* reserve = find<decltype(cuMemAddressReserve)>("cuMemAddressReserve");
  decltype(cuMemAddressFree)* free_addresses = find<decltype(cuMemAddressFree)>("cuMemAddressFree");
  decltype(cuMemCreate)* create = find<decltype(cuMemCreate)>("cuMemCreate");
  decltype(cuMemRelease)* release = find<decltype(cuMemRelease)>("cuMemRelease");
  decltype(cuMemMap)* map = find<decltype(cuMemMap)>("cuMemMap");
  decltype(cuMemUnmap)* unmap = find<decltype(cuMemUnmap)>("cuMemUnmap");
  decltype(cuMemSetAccess)* set_access = find<decltype(cuMemSetAccess)>("cuMemSetAccess");
};

/// One range of addresses, of which the first `fast_bytes` are memory of the current device, and the rest pinned host
/// memory. Kernels reach both, and so does a copy that stays within one. `data()` is as aligned as `fast_bytes` is.
class split_memory {
 public:
  split_memory() = default;
  split_memory(std::size_t fast_bytes, std::size_t slow_bytes) {
    require(fast_bytes > 0 && slow_bytes > 0, "both the fast and the slower memory must have some bytes");
    const int device = current_device();
    check(cudaSetDevice(device), "no CUDA device can be used");  // which gives the driver's calls a context
    range_ = std::make_unique<range>(device);
    const virtual_memory_calls& calls = range_->calls;
    const CUmemAllocationProp fast = pinned_at(CU_MEM_LOCATION_TYPE_DEVICE, device);
    const CUmemAllocationProp slow =
        pinned_at(CU_MEM_LOCATION_TYPE_HOST_NUMA, greater(device_attribute(cudaDevAttrHostNumaId), 0));

    std::size_t granule = 1;  // a power of two
    for (const CUmemAllocationProp* kind : {&fast, &slow}) {
      std::size_t own = 0;
      check_driver(calls.granularity(&own, kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                   "this GPU cannot map host memory beside its own");
      granule = greater(granule, own);
    }
    require(fast_bytes <= SIZE_MAX / 4 && slow_bytes <= SIZE_MAX / 4, "the pool is larger than any address space");
    const std::size_t fast_part = (fast_bytes + granule - 1) / granule * granule;
    const std::size_t slow_part = (slow_bytes + granule - 1) / granule * granule;
    check_driver(calls.reserve(&range_->first, fast_part + slow_part, granule, 0, 0),
                 "could not reserve addresses for the pool");
    range_->bytes = fast_part + slow_part;
    range_->append(fast, fast_part, "device memory");
    range_->append(slow, slow_part, "pinned host memory");
    const auto open = [&](std::size_t offset, std::size_t bytes, CUmemLocation user) {
      const CUmemAccessDesc access{.location = user, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
      check_driver(calls.set_access(range_->first + offset, bytes, &access, 1), "could not give access to the pool");
    };
    open(0, fast_part, fast.location);
    open(fast_part, slow_part, fast.location);
    open(fast_part, slow_part, slow.location);  // the driver may use the CPU for a copy from host memory to host memory
    range_->unused = fast_part - fast_bytes;
  }

  [[nodiscard]] std::byte* data() const noexcept {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return range_ ? reinterpret_cast<std::byte*>(range_->first + range_->unused) : nullptr;
  }

 private:
  /// The runtime gives the driver's errors the same numbers.
  static void check_driver(CUresult result, const std::string& what) {
    check(static_cast<cudaError_t>(result), what.c_str());
  }

  [[nodiscard]] static CUmemAllocationProp pinned_at(CUmemLocationType type, int id) noexcept {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = type;
    properties.location.id = id;
    return properties;
  }

  struct range {
    explicit range(int owner) : device(owner) {}
    range(const range&) = delete;
    range& operator=(const range&) = delete;

    /// Like `cudaFree`, it first waits for the kernels that may use the memory.
    ~range() {
      int current = device;
      cudaGetDevice(&current);
      cudaSetDevice(device);
      cudaDeviceSynchronize();
      if (parts[0] != 0) calls.unmap(first, parts[0]);
      if (parts[1] != 0) calls.unmap(first + parts[0], parts[1]);
      if (bytes != 0) calls.free_addresses(first, bytes);
      cudaSetDevice(current);
    }

    void append(const CUmemAllocationProp& properties, std::size_t size, const char* kind) {
      const std::string failure = "could not allocate " + std::to_string(size) + " bytes of " + kind;
      CUmemGenericAllocationHandle memory = 0;
      check_driver(calls.create(&memory, size, &properties, 0), failure);
      const CUresult mapped = calls.map(first + parts[0], size, 0, memory, 0);
      calls.release(memory);  // the mapping keeps it
      check_driver(mapped, failure);
      parts[parts[0] == 0 ? 0 : 1] = size;
    }

    virtual_memory_calls calls;
    int device;
    CUdeviceptr first = 0;
    std::size_t bytes = 0;
    std::size_t parts[2]{};  // the bytes that are mapped
    std::size_t unused = 0;  // before `data()`, so that the two memories meet at a granule's boundary
  };

  std::unique_ptr<range> range_;
};

#else

class split_memory {
 public:
  split_memory() = default;
  split_memory(std::size_t /*fast_bytes*/, std::size_t /*slow_bytes*/) {
    fail("slower memory needs CUDA 12.5 or later, but this was compiled with ", CUDART_VERSION);
  }
  [[nodiscard]] std::byte* data() const noexcept { return nullptr; }
};

#endif

}  // namespace kvcache::detail::cuda
