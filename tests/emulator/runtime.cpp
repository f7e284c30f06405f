// A runtime as lazy as CUDA's rules allow: work runs only when the host waits for it, and no stream
// waits for another unless it is told to. Device memory starts as NaN, and the host may not touch it.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "emulator/sanitizer.hpp"

namespace emulator {

struct graph {
  std::vector<std::function<void()>> work;
};

struct stream {
  std::deque<std::function<void()>> work;
  std::unique_ptr<graph> capture;
};

struct event {
  stream* source = nullptr;
  std::shared_ptr<bool> is_reached = std::make_shared<bool>(true);
};

int ptx_version = 80;

namespace {

struct allocation {
  std::size_t bytes;
  cudaMemoryType type;
};

/// Larger allocations are left as untouched address space.
constexpr std::size_t largest_guarded = std::size_t{256} << 20U;
constexpr std::size_t device_bytes = std::size_t{16} << 30U;

std::map<const std::byte*, allocation, std::greater<>> allocations;
stream default_stream;
std::set<stream*> streams{&default_stream};
counts totals;

stream& named(stream* handle) { return handle != nullptr ? *handle : default_stream; }

bool is_any_capturing() {
  return std::any_of(streams.begin(), streams.end(), [](const stream* one) { return one->capture != nullptr; });
}

void open_device_memory(bool is_open) {
  for (const auto& [memory, made] : allocations) {
    if (made.type == cudaMemoryTypeDevice && made.bytes <= largest_guarded) set_accessible(memory, made.bytes, is_open);
  }
}

cudaError_t wait(stream& target, const bool* is_enough = nullptr) {
  if (target.capture) return cudaErrorStreamCaptureUnsupported;
  ++totals.waits;
  if (target.work.empty()) return cudaSuccess;
  open_device_memory(true);
  for (; !target.work.empty() && (is_enough == nullptr || !*is_enough); target.work.pop_front()) target.work.front()();
  open_device_memory(false);
  return cudaSuccess;
}

cudaMemoryType type_of(const void* pointer) {
  const auto* byte = static_cast<const std::byte*>(pointer);
  const auto found = allocations.lower_bound(byte);
  const bool is_inside = found != allocations.end() && byte < found->first + found->second.bytes;
  return is_inside ? found->second.type : cudaMemoryTypeUnregistered;
}

cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

cudaError_t allocate(void** memory, std::size_t bytes, cudaMemoryType type) {
  if (is_any_capturing() && capture_mode != cudaStreamCaptureModeRelaxed) return cudaErrorStreamCaptureUnsupported;
  ++totals.allocations;
  *memory = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (bytes > device_bytes || ::posix_memalign(memory, 256, bytes) != 0) return cudaErrorMemoryAllocation;
  allocations[static_cast<std::byte*>(*memory)] = {bytes, type};
  if (bytes > largest_guarded) return cudaSuccess;
  std::memset(*memory, 0xFF, bytes);
  set_accessible(*memory, bytes, type != cudaMemoryTypeDevice);
  return cudaSuccess;
}

cudaError_t release(void* memory) {
  allocations.erase(static_cast<std::byte*>(memory));
  std::free(memory);
  return cudaSuccess;
}

}  // namespace

void enqueue(stream* target, std::function<void()> work) {
  stream& queue = named(target);
  queue.capture ? queue.capture->work.push_back(std::move(work)) : queue.work.push_back(std::move(work));
}

counts counted() { return totals; }

std::size_t& shared_limit(const void* kernel) {
  static std::map<const void*, std::size_t> limits;
  return limits.try_emplace(kernel, 48 << 10).first->second;
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming)

const char* cudaGetErrorName(cudaError_t error) {
  constexpr const char* names[] = {"cudaSuccess",
                                   "cudaErrorInvalidValue",
                                   "cudaErrorMemoryAllocation",
                                   "cudaErrorInvalidConfiguration",
                                   "cudaErrorNotReady",
                                   "cudaErrorStreamCaptureUnsupported"};
  return names[error];
}
const char* cudaGetErrorString(cudaError_t /*error*/) { return "an emulated error"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidValue; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 3 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (is_any_capturing()) return cudaErrorStreamCaptureUnsupported;
  // The default stream last, so that work which was wrongly left on it comes too late.
  for (stream* one : streams) {
    if (one != &default_stream) wait(*one);
  }
  return wait(default_stream);
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) { return allocate(memory, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaMallocHost(void** memory, std::size_t bytes) { return allocate(memory, bytes, cudaMemoryTypeHost); }
cudaError_t cudaFreeHost(void* memory) { return release(memory); }

cudaError_t cudaFree(void* memory) {
  const cudaError_t error = cudaDeviceSynchronize();
  return error != cudaSuccess ? error : release(memory);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  attributes->type = type_of(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t stream) {
  enqueue(stream, [=] { std::memset(memory, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (type_of(from) == cudaMemoryTypeUnregistered) {  // is staged at once
    const auto* first = static_cast<const std::byte*>(from);
    enqueue(stream,
            [to, staged = std::vector(first, first + bytes)] { std::memcpy(to, staged.data(), staged.size()); });
  } else {
    enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  }
  return type_of(to) == cudaMemoryTypeUnregistered ? wait(named(stream)) : cudaSuccess;
}

cudaError_t cudaMemset(void* memory, int value, std::size_t bytes) {
  return cudaMemsetAsync(memory, value, bytes, nullptr);
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  streams.insert(*stream = new emulator::stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const cudaError_t error = wait(*stream);
  streams.erase(stream);
  delete stream;
  return error;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait(named(stream)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  enqueue(stream, [awaited = *event] {
    for (; !*awaited.is_reached; awaited.source->work.pop_front()) awaited.source->work.front()();
  });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  ++totals.allocations;
  *event = new emulator::event;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {.source = &named(stream), .is_reached = std::make_shared<bool>(false)};
  enqueue(stream, [is_reached = event->is_reached] { *is_reached = true; });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return *event->is_reached ? cudaSuccess : cudaErrorNotReady; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return *event->is_reached ? cudaSuccess : wait(*event->source, event->is_reached.get());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = named(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  stream->capture = std::make_unique<graph>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture.release();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph) {
  *executable = new emulator::graph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const auto& work : executable->work) enqueue(stream, work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }

// NOLINTEND(readability-identifier-naming)
