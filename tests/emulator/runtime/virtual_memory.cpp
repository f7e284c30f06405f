// The driver's calls for virtual memory, as cuda.h describes them. Programs get them from the runtime, by name.

#include <cuda.h>

#include <map>
#include <string_view>

#include "emulator/machine/global_memory.hpp"
#include "emulator/runtime/stream.hpp"

using namespace emulator;

namespace {

constexpr std::size_t granule = 64 << 10;

struct memory {
  std::size_t bytes;
  bool is_on_host;
  bool is_open_to_host = false;
};

std::map<CUdeviceptr, std::size_t> reservations;
std::map<CUmemGenericAllocationHandle, memory> handles;
std::map<CUdeviceptr, memory> mappings;

/// The driver and the runtime number their errors alike, but the driver keeps no last error.
CUresult driver_call(const auto& body) {
  const cudaError_t before = caller.last_error;
  const cudaError_t result = call(body);
  caller.last_error = before;
  return static_cast<CUresult>(result);
}

bool is_on_host(const CUmemAllocationProp& properties) {
  const auto [type, id] = properties.location;
  require(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED);
  require(type == CU_MEM_LOCATION_TYPE_HOST_NUMA ? id == 0 : type == CU_MEM_LOCATION_TYPE_DEVICE && id < devices);
  return type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
}

bool has_mapping_in(CUdeviceptr first, std::size_t bytes) {
  auto last = mappings.lower_bound(first + bytes);
  if (last == mappings.begin()) return false;
  --last;
  return last->first + last->second.bytes > first;
}

CUresult granularity(std::size_t* bytes, const CUmemAllocationProp* properties,
                     CUmemAllocationGranularity_flags /*option*/) {
  return driver_call([&] { *bytes = is_on_host(*properties) ? granule : granule / 2; });
}

CUresult reserve(CUdeviceptr* first, std::size_t bytes, std::size_t alignment, CUdeviceptr /*hint*/,
                 unsigned long long flags) {
  return driver_call([&] {
    require(bytes > 0 && bytes % granule == 0 && alignment <= granule && flags == 0);
    require(bytes <= 4 * global_memory::device_bytes, cudaErrorMemoryAllocation);
    *first = global_memory::reserve(bytes, granule);
    reservations[*first] = bytes;
  });
}

CUresult free_addresses(CUdeviceptr first, std::size_t bytes) {
  return driver_call([&] {
    require(reservations.contains(first) && reservations[first] == bytes && !has_mapping_in(first, bytes));
    reservations.erase(first);
  });
}

CUresult create(CUmemGenericAllocationHandle* handle, std::size_t bytes, const CUmemAllocationProp* properties,
                unsigned long long flags) {
  return driver_call([&] {
    static CUmemGenericAllocationHandle latest = 0;
    forbid_during_captures();
    ++asked.allocations;
    const bool is_host = is_on_host(*properties);
    require(bytes > 0 && bytes % (is_host ? granule : granule / 2) == 0 && flags == 0);
    require(bytes <= global_memory::device_bytes, cudaErrorMemoryAllocation);
    *handle = ++latest;
    handles[latest] = {bytes, is_host};
  });
}

CUresult release(CUmemGenericAllocationHandle handle) {
  return driver_call([&] { require(handles.erase(handle) == 1); });
}

CUresult map(CUdeviceptr first, std::size_t bytes, std::size_t offset, CUmemGenericAllocationHandle handle,
             unsigned long long flags) {
  return driver_call([&] {
    require(handles.contains(handle) && handles[handle].bytes == bytes && offset == 0 && flags == 0);
    auto around = reservations.upper_bound(first);
    require(around != reservations.begin() && first % granule == 0 && !has_mapping_in(first, bytes));
    --around;
    require(first + bytes <= around->first + around->second);
    mappings[first] = handles[handle];
  });
}

/// It does not wait for the device, so a kernel that is still to run finds the memory gone.
CUresult unmap(CUdeviceptr first, std::size_t bytes) {
  return driver_call([&] {
    require(mappings.contains(first) && mappings[first].bytes == bytes);
    mappings.erase(first);
    if (const allocation* opened = global_memory::find(first)) global_memory::release(*opened);
  });
}

/// Stricter than the driver: it takes one mapping at a time, and no access or copy may then span two.
CUresult set_access(CUdeviceptr first, std::size_t bytes, const CUmemAccessDesc* access, std::size_t count) {
  return driver_call([&] {
    require(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    require(mappings.contains(first) && mappings[first].bytes == bytes);
    if (access->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) {
      require(mappings[first].is_on_host);
      mappings[first].is_open_to_host = true;
      return;
    }
    require(access->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    require(global_memory::allocate_at(first, bytes, access->location.id) != nullptr, cudaErrorMemoryAllocation);
  });
}

/// `Declared` is the function's type in cuda.h.
template <class Declared>
void* entry(Declared* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

int emulator::mapped_objects() {
  const std::scoped_lock hold(runtime_lock);
  return static_cast<int>(reservations.size() + handles.size() + mappings.size());
}

bool emulator::is_mapped_to_host(const void* address) {
  const std::scoped_lock hold(runtime_lock);
  const auto at = reinterpret_cast<CUdeviceptr>(address);
  return has_mapping_in(at, 1) && std::prev(mappings.upper_bound(at))->second.is_open_to_host;
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* status) {
  static const std::map<std::string_view, void*> known{
      {"cuMemGetAllocationGranularity", entry<decltype(cuMemGetAllocationGranularity)>(granularity)},
      {"cuMemAddressReserve", entry<decltype(cuMemAddressReserve)>(reserve)},
      {"cuMemAddressFree", entry<decltype(cuMemAddressFree)>(free_addresses)},
      {"cuMemCreate", entry<decltype(cuMemCreate)>(create)},
      {"cuMemRelease", entry<decltype(cuMemRelease)>(release)},
      {"cuMemMap", entry<decltype(cuMemMap)>(map)},
      {"cuMemUnmap", entry<decltype(cuMemUnmap)>(unmap)},
      {"cuMemSetAccess", entry<decltype(cuMemSetAccess)>(set_access)}};
  return call([&] {
    *function = known.contains(name) ? known.at(name) : nullptr;
    if (status != nullptr)
      *status = *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  });
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
