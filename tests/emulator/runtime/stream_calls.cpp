// Streams, events and graphs.

#include <chrono>
#include <utility>

#include "emulator/runtime/stream.hpp"

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

struct CUevent_st {
  using clock = std::chrono::steady_clock;

  int device;
  bool is_timed;
  mark recorded{};
  std::weak_ptr<capture> captured{};  ///< If it was last recorded in a capture that is still open.
  std::shared_ptr<clock::time_point> time{};

  void require_host_may_ask() const {
    if (const auto open = captured.lock()) open->invalidate(cudaErrorCapturedEvent);
    forbid_during_captures();
  }
};

struct CUgraph_st {
  std::vector<task> tasks;
};

struct CUgraphExec_st {
  std::vector<task> tasks;
};

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* made, unsigned flags) {
  const auto role = (flags & cudaStreamNonBlocking) != 0 ? stream::role::independent : stream::role::blocking;
  return call([&] { *made = reinterpret_cast<cudaStream_t>(&stream::create(role)); });
}

cudaError_t cudaStreamCreate(cudaStream_t* made) { return cudaStreamCreateWithFlags(made, cudaStreamDefault); }

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return call([&] {
    const mark last = stream::named(handle).end();
    last.reach();
    std::erase(stream::all(), last.source);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return call([&] { stream::named(handle).synchronize(); });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return call([&] {
    stream& asked_of = stream::named(handle);
    if (asked_of.capturing) asked_of.capturing->invalidate();
    forbid_during_captures();
    require(asked_of.end().is_reached(), cudaErrorNotReady);
  });
}

cudaError_t cudaStreamGetDevice(cudaStream_t handle, int* device) {
  return call([&] { *device = stream::named(handle).device; });
}

cudaError_t cudaStreamGetId(cudaStream_t handle, unsigned long long* id) {
  return call([&] { *id = stream::named(handle).id; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  return call([&] {
    stream& waiter = stream::named(handle);
    const std::shared_ptr<capture> open = event->captured.lock();
    if (waiter.capturing && waiter.capturing != open && (open || event->recorded.source))
      waiter.capturing->invalidate(cudaErrorStreamCaptureIsolation);
    if (open) waiter.capturing = open;
    waiter.enqueue([awaited = event->recorded] { awaited.reach(); });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* made, unsigned flags) {
  return call([&] {
    ++asked.allocations;
    *made = new CUevent_st{caller.device, (flags & cudaEventDisableTiming) == 0};
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* made) { return cudaEventCreateWithFlags(made, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return call([&] {
    stream& target = stream::named(handle);
    require(target.device == event->device, cudaErrorInvalidResourceHandle);
    event->time = std::make_shared<CUevent_st::clock::time_point>();
    target.enqueue([time = event->time] { *time = CUevent_st::clock::now(); });
    event->captured = target.capturing;
    event->recorded = target.capturing ? mark{} : target.end();
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call([&] {
    event->require_host_may_ask();
    require(event->recorded.is_reached(), cudaErrorNotReady);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] {
    event->require_host_may_ask();
    if (!event->recorded.is_reached()) ++asked.waits;
    event->recorded.reach();
  });
}

/// The time that the emulator took.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    for (const CUevent_st* event : {start, end}) {
      require(event->is_timed && event->recorded.source, cudaErrorInvalidResourceHandle);
      require(event->recorded.is_reached(), cudaErrorNotReady);
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call([&] { std::swap(*mode, caller.capture_mode); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return call([&] {
    static std::uint64_t captures = 0;
    stream& target = stream::named(handle);
    require(!target.is_legacy(), cudaErrorStreamCaptureUnsupported);
    require(!target.capturing, cudaErrorIllegalState);
    target.capturing = std::make_shared<capture>(capture{++captures, mode, handle});
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return call([&] {
    const std::shared_ptr<capture> ended = stream::named(handle).capturing;
    require(ended != nullptr, cudaErrorIllegalState);
    require(ended->origin == handle, cudaErrorStreamCaptureUnmatched);
    for (const auto& one : stream::all()) {
      if (one->capturing == ended) one->capturing.reset();
    }
    *graph = nullptr;
    require(!ended->is_invalid, cudaErrorStreamCaptureInvalidated);
    *graph = new CUgraph_st{std::move(ended->tasks)};
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {  // NOLINT(readability-non-const-parameter)
  return call([&] {
    if (graph != nullptr || nodes != nullptr || edges != nullptr || count != nullptr) fail("graphs have no nodes here");
    const capture* open = stream::named(handle).capturing.get();
    *status = cudaStreamCaptureStatusNone;
    if (open == nullptr) return;
    *status = open->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id != nullptr) *id = open->id;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long /*flags*/) {
  return call([&] {
    require(graph != nullptr);
    *made = new CUgraphExec_st{graph->tasks};
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  return call([&] {
    for (const task& one : graph->tasks) stream::named(handle).enqueue(one);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return call([&] { delete graph; });
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
