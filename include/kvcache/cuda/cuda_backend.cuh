#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cuda/checks.cuh"
#include "kvcache/cuda/detail/kernel/apply_plan.cuh"
#include "kvcache/cuda/detail/mass_queue.cuh"
#include "kvcache/cuda/detail/staging_ring.cuh"
#include "kvcache/view/backend.hpp"
#include "kvcache/view/detail/pool_description.hpp"

namespace kvcache {

/// Keeps the pool, the tables and the batch on the current CUDA device, at fixed addresses. A plan is
/// applied in the order of the stream given to `cache::prepare`, with no allocation and no waiting.
class cuda_backend {
 public:
  static constexpr memory_space space = memory_space::device;
  static constexpr block_layout native_layout = block_layout::head_major;

  explicit cuda_backend(const backend_shape& shape)
      : fetched_(detail::greater(shape.max_masses, shape.most_masses)),
        block_chunks_(static_cast<std::int64_t>(shape.block_bytes / sizeof(uint4))),
        groups_(shape.groups),
        size_(detail::round_up(shape.table_words, line_words)),
        rows_(append<batch_row>(detail::greater(shape.max_rows, shape.most_rows))),
        slots_(append<std::int64_t>(detail::greater(shape.max_tokens, shape.most_tokens) * shape.groups)),
        positions_(append<std::int32_t>(detail::greater(shape.max_tokens, shape.most_tokens))),
        sink_positions_(append<std::int32_t>(detail::greater(shape.max_tokens, shape.most_tokens))),
        mass_(append<float>(detail::greater(shape.max_masses, shape.most_masses))),
        places_(append<layer_place>(std::ssize(shape.places))),
        words_(detail::cuda::allocate_on_device<std::int32_t>(size_)),
        pool_(shape.memory.data()) {
    using detail::cuda::check;
    if (shape.memory.empty()) {
      owned_ = detail::cuda::allocate_on_device<std::byte>(static_cast<std::int64_t>(shape.blocks * shape.block_bytes));
      pool_ = owned_.get();
    }
    detail::cuda::require_reachable(pool_, "the cache's memory");
    constexpr const char* failure = "could not set up the cache's tables";
    check(cudaMemset(words_.get(), 0, static_cast<std::size_t>(size_) * sizeof(std::int32_t)), failure);
    check(cudaMemset(data(slots_), no_slot, static_cast<std::size_t>(slots_.capacity) * sizeof(std::int64_t)), failure);
    check(cudaMemcpy(data(places_), shape.places.data(), shape.places.size_bytes(), cudaMemcpyHostToDevice), failure);
    check(cudaStreamSynchronize(nullptr), failure);  // the engine's stream need not wait for the default one
  }

  [[nodiscard]] std::byte* pool() const noexcept { return pool_; }
  [[nodiscard]] const std::int32_t* table_words() const noexcept { return words_.get(); }
  [[nodiscard]] const layer_place* places() const noexcept { return data(places_); }

  void check_device(cudaStream_t stream = nullptr) const {
    detail::cuda::require_current(device_, "the cache");
    detail::cuda::require_stream_on(device_, stream, "the cache");
  }
  static void check(cudaStream_t stream = nullptr) {
    refuse_capture(stream,
                   "prepare cannot be captured, since every step has its own plan: capture the kernels over "
                   "padded_batch(), and call prepare before each replay");
  }

  batch_view apply(const step_plan& plan, cudaStream_t stream = nullptr) {
    copy_blocks(plan.copies, stream);

    auto edits = edits_.write(stream, [&](array_ref<const table_edit> lines) {
      const auto blocks = detail::ceil_div(lines.size() * line_words, detail::cuda::block_threads);
      detail::cuda::launch(detail::cuda::apply_edits<table_edit>,
                           {.blocks = dim3(static_cast<unsigned>(blocks)), .threads = detail::cuda::block_threads},
                           stream, lines, words_.get());
    });
    for (const table_edit& edit : plan.table_edits) edits.push(edit);
    replace(rows_, plan.rows, 0, edits);
    replace(slots_, plan.slots, no_slot, edits);
    replace(positions_, plan.positions, 0, edits);
    replace(sink_positions_, plan.sink_positions, 0, edits);
    edits.flush();

    stream_ = stream;
    mass_.used_bytes = static_cast<std::size_t>(plan.masses) * sizeof(float);
    if (plan.masses > 0)
      detail::cuda::check(cudaMemsetAsync(data(mass_), 0, mass_.used_bytes, stream), "could not clear block_mass");
    batch_view batch = padded(static_cast<int>(plan.rows.size()), std::ssize(plan.positions));
    batch.block_mass = {data(mass_), plan.masses};
    return batch;
  }

  /// On the stream of the latest `apply`.
  bool fetch_mass() {
    detail::cuda::require_current(device_, "the cache");
    refuse_capture(stream_, "observe cannot be captured: call it after each replay");
    return fetched_.push({data(mass_), static_cast<std::int64_t>(mass_.used_bytes / sizeof(float))}, stream_);
  }
  std::span<const float> take_mass() noexcept { return fetched_.pop(); }

  /// An event after all that is now on the stream of the latest `apply`.
  [[nodiscard]] detail::cuda::event mark() const {
    detail::cuda::require_current(device_, "the cache");
    refuse_capture(stream_, "a transfer cannot be captured");
    detail::cuda::event reached = detail::cuda::make_event();
    detail::cuda::check(cudaEventRecord(reached.get(), stream_), "could not order a transfer");
    return reached;
  }

  [[nodiscard]] batch_view padded(int rows, std::int64_t tokens) const {
    detail::require_between("a padded batch's rows", std::int64_t{rows}, 0, rows_.capacity);
    detail::require_between("a padded batch's tokens", tokens, 0, positions_.capacity);
    return {.rows = {data(rows_), rows},
            .slots = {data(slots_), tokens * groups_},
            .groups = groups_,
            .positions = {data(positions_), tokens},
            .sink_positions = {data(sink_positions_), tokens},
            .block_mass = {data(mass_), mass_.capacity}};
  }

  /// For the tiers. Their copies run on a stream of their own, behind a `mark`. Only the thread that asked for a copy
  /// waits for it.
  friend detail::device_link link_to(cuda_backend& backend) {
    namespace cuda = detail::cuda;
    const int device = cuda::current_device();
    cudaStream_t made = nullptr;
    cuda::check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), "could not create a stream for transfers");
    const std::shared_ptr<std::remove_pointer_t<cudaStream_t>> stream(made, cuda::releaser<cudaStreamDestroy>());
    const auto copy = [device, stream](const detail::fence& after, std::byte* to, const std::byte* from,
                                       std::size_t bytes) {
      constexpr const char* failure = "could not transfer a block";
      const cuda::relaxed_capture engine_may_be_capturing;
      cuda::check(cudaSetDevice(device), failure);
      cuda::check(cudaStreamWaitEvent(stream.get(), static_cast<cudaEvent_t>(after.get()), 0), failure);
      cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()), failure);
      cuda::check(cudaStreamSynchronize(stream.get()), failure);
    };
    return {[&backend] { return detail::fence(backend.mark()); }, copy};
  }

  /// A padded batch that is large enough for any plan.
  friend batch_view largest_batch(const cuda_backend& backend) {
    return backend.padded(static_cast<int>(backend.rows_.capacity), backend.positions_.capacity);
  }

 private:
  static constexpr int line_words = table_edit::line_words;
  static constexpr std::size_t line_bytes = sizeof(table_edit::words);
  static constexpr int no_slot = 0xFF;  // each byte of −1

  static void refuse_capture(cudaStream_t stream, const char* reason) {
    detail::require(!detail::cuda::is_capturing(stream), reason);
  }

  /// The batch's arrays follow the tables in one array of words, so one kernel edits them all.
  template <class T>
  struct region {
    std::int64_t first_word;
    std::int64_t capacity;
    std::size_t used_bytes = 0;  ///< The rest is padding.
  };

  template <class T>
  region<T> append(std::int64_t capacity) noexcept {
    const region<T> added{.first_word = size_, .capacity = capacity};
    size_ += detail::round_up(capacity * std::int64_t{sizeof(T)} / 4, line_words);
    return added;
  }

  template <class T>
  [[nodiscard]] T* data(const region<T>& array) const noexcept {
    return reinterpret_cast<T*>(words_.get() + array.first_word);
  }

  /// Writes the new values, and `padding` bytes over whatever remains of the old.
  template <class T>
  static void replace(region<T>& array, const std::vector<T>& values, int padding, auto& edits) {
    const auto bytes = std::as_bytes(std::span(values));
    for (std::size_t at = 0; at < detail::greater(bytes.size(), array.used_bytes); at += line_bytes) {
      table_edit edit;
      edit.first_word = array.first_word + static_cast<std::int64_t>(at / sizeof(std::int32_t));
      std::memset(edit.words, padding, line_bytes);
      if (at < bytes.size()) std::memcpy(edit.words, &bytes[at], detail::lesser(line_bytes, bytes.size() - at));
      edits.push(edit);
    }
    array.used_bytes = bytes.size();
  }

  void copy_blocks(const std::vector<block_copy>& wanted, cudaStream_t stream) {
    auto copies = copies_.write(stream, [&](array_ref<const block_copy> listed) {
      constexpr std::int64_t chunks_a_thread = 8;
      const auto width = detail::ceil_div(block_chunks_, chunks_a_thread * detail::cuda::block_threads);
      detail::cuda::launch(detail::cuda::copy_blocks<uint4>,
                           {.blocks = dim3(static_cast<unsigned>(width), static_cast<unsigned>(listed.size())),
                            .threads = detail::cuda::block_threads},
                           stream, listed.data(), reinterpret_cast<uint4*>(pool_), block_chunks_);
    });
    for (const block_copy& copy : wanted) copies.push(copy);
    copies.flush();
  }

  // First, so that they outlast the device memory, whose release waits for the kernels that read them.
  detail::cuda::staging_ring<table_edit> edits_{1024};
  detail::cuda::staging_ring<block_copy> copies_{256};
  detail::cuda::mass_queue fetched_;

  int device_ = detail::cuda::current_device();
  std::int64_t block_chunks_;
  int groups_;
  std::int64_t size_;  // in words
  region<batch_row> rows_;
  region<std::int64_t> slots_;
  region<std::int32_t> positions_;
  region<std::int32_t> sink_positions_;
  region<float> mass_;
  region<layer_place> places_;
  detail::cuda::device_memory<std::int32_t> words_;
  detail::cuda::device_memory<std::byte> owned_;
  std::byte* pool_;
  cudaStream_t stream_ = nullptr;
};
static_assert(mass_backend<cuda_backend>);

}  // namespace kvcache
