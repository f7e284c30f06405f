#pragma once

// Streams are as lazy as CUDA's rules allow: work runs only when the host waits for it, and no stream waits for
// another unless it must.

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "emulator/runtime/runtime.hpp"

namespace emulator {

using task = std::function<void()>;

/// A graph in the making. Its streams add to one list, which keeps every order that they asked for.
struct capture {
  std::uint64_t id;
  cudaStreamCaptureMode mode;
  cudaStream_t origin;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<task> tasks{};
  bool is_invalid = false;

  /// The call that is under way may not be made during this capture, and ruins it.
  [[noreturn]] void invalidate(cudaError_t error = cudaErrorStreamCaptureUnsupported);
};

class stream;

/// A place in a stream's work.
struct mark {
  std::shared_ptr<stream> source;
  std::uint64_t tasks = 0;

  [[nodiscard]] bool is_reached() const;
  /// Runs the work before it.
  void reach() const;
};

class stream : public std::enable_shared_from_this<stream> {
 public:
  /// A blocking stream and its device's legacy default stream wait for each other.
  enum class role : std::uint8_t { legacy, blocking, independent };

  stream(int on_device, role played);

  [[nodiscard]] static stream& create(role played);
  /// Also takes the handles of the current device's default streams.
  [[nodiscard]] static stream& named(cudaStream_t handle);
  [[nodiscard]] static std::vector<std::shared_ptr<stream>>& all();

  /// Into the stream's capture, if it has one.
  void enqueue(task more);
  [[nodiscard]] mark end() { return {shared_from_this(), started_ + queue_.size()}; }
  void synchronize();
  [[nodiscard]] bool is_legacy() const { return role_ == role::legacy; }

  const int device;
  const std::uint64_t id;
  std::shared_ptr<capture> capturing;

 private:
  friend mark;

  role role_;
  std::deque<task> queue_;
  std::uint64_t started_ = 0;
};

/// For a call that may wait or allocate. Unless the thread's mode is relaxed, that ruins its own captures. In global
/// mode it also ruins those that other threads began in global mode.
void forbid_during_captures();

/// Runs the work of all the device's streams.
void drain(int device);

}  // namespace emulator
