#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvcache/core/array_ref.hpp"
#include "kvcache/cuda/runtime.cuh"

namespace kvcache::detail::cuda {

/// Hands records to kernels through pinned memory, a segment at a time. An event guards each segment, so
/// the host waits only if it gets a whole ring ahead of the GPU.
template <class Record>
class staging_ring {
 public:
  /// Fills segments with records, and calls `consume` to launch the kernel that reads each segment.
  template <class Consume>
  class writer {
   public:
    writer(staging_ring& ring, cudaStream_t stream, Consume consume)
        : ring_(ring), stream_(stream), consume_(consume) {}

    void push(const Record& record) {
      if (size_ == 0) records_ = ring_.acquire();
      records_[size_++] = record;
      if (size_ == ring_.segment_records_) flush();
    }

    void flush() {
      if (size_ == 0) return;
      consume_(array_ref<const Record>(records_, size_));
      ring_.release(stream_);
      size_ = 0;
    }

   private:
    staging_ring& ring_;
    cudaStream_t stream_;
    Consume consume_;
    Record* records_ = nullptr;
    std::int64_t size_ = 0;
  };

  explicit staging_ring(std::int64_t segment_records)
      : segment_records_(segment_records), memory_(allocate_pinned<Record>(segments * segment_records)) {
    while (std::ssize(read_) < segments) read_.push_back(make_event());
  }

  /// `consume(records)` must read them on `stream`. Flush the writer at the end.
  template <class Consume>
  [[nodiscard]] writer<Consume> write(cudaStream_t stream, Consume consume) {
    return {*this, stream, consume};
  }

 private:
  static constexpr std::int64_t segments = 64;

  Record* acquire() {
    const relaxed_capture another_thread_may_be_capturing;
    if (cudaEventQuery(read_[next_].get()) != cudaSuccess)
      check(cudaEventSynchronize(read_[next_].get()), "earlier work on the cache's stream failed");
    return memory_.get() + static_cast<std::int64_t>(next_) * segment_records_;
  }

  void release(cudaStream_t stream) {
    check(cudaEventRecord(read_[next_].get(), stream), "could not record a CUDA event");
    next_ = (next_ + 1) % read_.size();
  }

  std::int64_t segment_records_;
  pinned_memory<Record> memory_;
  std::vector<event> read_;  // [segment]
  std::size_t next_ = 0;
};

}  // namespace kvcache::detail::cuda
