// Allocations, and copies between them.

#include <cstring>

#include "emulator/machine/global_memory.hpp"
#include "emulator/runtime/stream.hpp"

using namespace emulator;

namespace {

const allocation* allocation_at(const void* pointer) {
  return global_memory::find(reinterpret_cast<std::uint64_t>(pointer));
}

bool is_on_device(const void* pointer) {
  const allocation* found = allocation_at(pointer);
  return found != nullptr && found->kind == memory_kind::device;
}

/// Where the bytes are kept. A range that begins in an allocation must end in it.
std::byte* data_at(const void* pointer, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uint64_t>(pointer);
  const allocation* found = global_memory::find(address);
  if (found == nullptr) return static_cast<std::byte*>(const_cast<void*>(pointer));
  if (!found->holds(address, bytes)) fail("out of bounds of global memory: a copy or a fill of ", bytes, " bytes");
  return found->at(address);
}

cudaError_t allocate(void** memory, std::size_t bytes, memory_kind kind) {
  return call([&] {
    forbid_during_captures();
    ++asked.allocations;
    *memory = nullptr;
    if (bytes == 0) return;
    const allocation* made = global_memory::allocate(bytes, kind, caller.device);
    require(made != nullptr, cudaErrorMemoryAllocation);
    *memory = reinterpret_cast<void*>(made->address);  // NOLINT(performance-no-int-to-ptr)
  });
}

/// Like CUDA, it waits for the device first.
cudaError_t release(void* memory, bool is_pinned) {
  return call([&] {
    if (memory == nullptr) return;
    forbid_during_captures();
    const allocation* made = allocation_at(memory);
    require(made != nullptr && made->address == reinterpret_cast<std::uint64_t>(memory) &&
            (made->kind == memory_kind::pinned) == is_pinned);
    ++asked.waits;
    drain(made->device);
    global_memory::release(*made);
  });
}

void require_direction(const void* to, const void* from, cudaMemcpyKind kind) {
  const auto suits = [](const void* pointer, bool should_be_on_device) {
    return should_be_on_device ? allocation_at(pointer) != nullptr : !is_on_device(pointer);
  };
  require(kind == cudaMemcpyDefault ||
          (suits(to, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice) &&
           suits(from, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice)));
}

/// Pageable memory is staged at once if it is the source, and waited for if it is the target.
void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, stream& queue) {
  if (bytes == 0) return;
  require_direction(to, from, kind);
  if (allocation_at(from) == nullptr) {
    const auto* first = static_cast<const std::byte*>(from);
    queue.enqueue(
        [=, staged = std::vector(first, first + bytes)] { std::memcpy(data_at(to, bytes), staged.data(), bytes); });
  } else {
    queue.enqueue([=] { std::memcpy(data_at(to, bytes), data_at(from, bytes), bytes); });
  }
  if (allocation_at(to) == nullptr && !queue.capturing) queue.synchronize();
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocate(memory, bytes, memory_kind::device); }
cudaError_t cudaMallocHost(void** memory, size_t bytes) { return allocate(memory, bytes, memory_kind::pinned); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) { return cudaMallocHost(memory, bytes); }
cudaError_t cudaMallocManaged(void** memory, size_t bytes, unsigned /*flags*/) {
  return allocate(memory, bytes, memory_kind::managed);
}

cudaError_t cudaFree(void* memory) { return release(memory, false); }
cudaError_t cudaFreeHost(void* memory) { return release(memory, true); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *free = global_memory::bytes_free(caller.device);
    *total = global_memory::device_bytes;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call([&] {
    *attributes = {};
    attributes->device = cudaInvalidDeviceId;
    attributes->hostPointer = is_on_device(pointer) ? nullptr : const_cast<void*>(pointer);
    if (const allocation* found = allocation_at(pointer)) {
      constexpr cudaMemoryType types[] = {cudaMemoryTypeDevice, cudaMemoryTypeHost, cudaMemoryTypeManaged};
      attributes->type = types[static_cast<int>(found->kind)];
      attributes->device = found->device;
      attributes->devicePointer = const_cast<void*>(pointer);
    }
  });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t handle) {
  return call([&] {
    if (bytes == 0) return;
    require(allocation_at(memory) != nullptr);
    stream::named(handle).enqueue([=] { std::memset(data_at(memory, bytes), value, bytes); });
  });
}

cudaError_t cudaMemset(void* memory, int value, size_t bytes) { return cudaMemsetAsync(memory, value, bytes, nullptr); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t handle) {
  return call([&] { copy(to, from, bytes, kind, stream::named(handle)); });
}

/// It returns once the host's side of the copy is over, which may be before the device's is.
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return call([&] {
    const auto is_pinned = [](const void* pointer) {
      return allocation_at(pointer) != nullptr && !is_on_device(pointer);
    };
    copy(to, from, bytes, kind, stream::named(nullptr));
    if (is_pinned(to) || is_pinned(from)) stream::named(nullptr).synchronize();
  });
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
