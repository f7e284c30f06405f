#include "emulator/runtime/stream.hpp"

#include <utility>

namespace emulator {
namespace {

std::uint64_t streams_made = 0;

}  // namespace

void capture::invalidate(cudaError_t error) {
  is_invalid = true;
  throw error;  // NOLINT(misc-throw-by-value-catch-by-reference)
}

bool mark::is_reached() const { return source == nullptr || source->started_ >= tasks; }

void mark::reach() const {
  while (!is_reached()) {
    const task next = std::move(source->queue_.front());
    source->queue_.pop_front();
    ++source->started_;
    next();
  }
}

stream::stream(int on_device, role played) : device(on_device), id(++streams_made), role_(played) {}

/// Never destroyed, since a program's static objects may use streams as it ends.
std::vector<std::shared_ptr<stream>>& stream::all() {
  static auto& streams = *new std::vector<std::shared_ptr<stream>>;
  return streams;
}

stream& stream::create(role played) { return *all().emplace_back(std::make_shared<stream>(caller.device, played)); }

stream& stream::named(cudaStream_t handle) {
  static stream* legacy[devices];
  thread_local stream* per_thread[devices];
  const bool is_legacy = handle == nullptr || handle == cudaStreamLegacy;
  if (is_legacy || handle == cudaStreamPerThread) {
    stream*& found = (is_legacy ? legacy : per_thread)[caller.device];
    if (found == nullptr) found = &create(is_legacy ? role::legacy : role::blocking);
    return *found;
  }
  for (const auto& one : all()) {
    if (static_cast<void*>(one.get()) == handle) return *one;
  }
  fail("a stream was used that does not exist");
}

void stream::enqueue(task more) {
  if (capturing) {
    require(!capturing->is_invalid, cudaErrorStreamCaptureInvalidated);
    capturing->tasks.push_back(std::move(more));
    return;
  }
  for (const auto& other : all()) {
    if (other->device != device || other->role_ == role_ || std::max(other->role_, role_) == role::independent)
      continue;
    if (other->capturing) other->capturing->invalidate(cudaErrorStreamCaptureImplicit);
    if (!other->queue_.empty()) queue_.emplace_back([earlier = other->end()] { earlier.reach(); });
  }
  queue_.push_back(std::move(more));
}

void stream::synchronize() {
  if (capturing) capturing->invalidate();
  forbid_during_captures();
  ++asked.waits;
  if (is_legacy()) enqueue([] {});  // which waits for the blocking streams
  end().reach();
}

void forbid_during_captures() {
  if (caller.capture_mode == cudaStreamCaptureModeRelaxed) return;
  bool is_forbidden = false;
  for (const auto& one : stream::all()) {
    capture* open = one->capturing.get();
    if (open == nullptr || open->mode == cudaStreamCaptureModeRelaxed) continue;
    const bool are_both_global = open->mode == cudaStreamCaptureModeGlobal && caller.capture_mode == open->mode;
    if (are_both_global || open->thread == std::this_thread::get_id()) is_forbidden = open->is_invalid = true;
  }
  require(!is_forbidden, cudaErrorStreamCaptureUnsupported);
}

void drain(int device) {
  // The default stream last, so that work which was wrongly left on it comes too late.
  for (const bool wants_legacy : {false, true}) {
    for (const auto& one : stream::all()) {
      if (one->device == device && one->is_legacy() == wants_legacy) one->end().reach();
    }
  }
}

}  // namespace emulator
