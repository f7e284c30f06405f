#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cuda/checks.cuh"
#include "kvcache/cuda/detail/kernel/apply_plan.cuh"
#include "kvcache/cuda/detail/kernel/summarize.cuh"
#include "kvcache/cuda/detail/mass_queue.cuh"
#include "kvcache/cuda/detail/split_memory.cuh"
#include "kvcache/cuda/detail/staging_ring.cuh"
#include "kvcache/cuda/detail/transfer_stream.cuh"
#include "kvcache/view/backend.hpp"
#include "kvcache/view/detail/pool_description.hpp"

namespace kvcache {

/// Keeps the pool, the tables and the batch on the current CUDA device, at fixed addresses. A plan is
/// applied in the order of the stream given to `cache::prepare`, with no allocation and no waiting.
class cuda_backend {
 public:
  static constexpr memory_space space = memory_space::device;
  static constexpr block_layout native_layout = block_layout::head_major;
  static constexpr bool applies_whole_plans = true;
  static constexpr bool has_slow_memory = true;

  explicit cuda_backend(const backend_shape& shape)
      : fetched_(detail::greater(shape.max_masses, shape.most_masses)),
        block_chunks_(static_cast<std::int64_t>(shape.block_bytes / sizeof(uint4))),
        summary_chunks_(static_cast<std::int64_t>(shape.summary_bytes / sizeof(uint4))),
        groups_(shape.groups),
        state_parts_(shape.state_parts),
        size_(detail::round_up(shape.table_words, line_words)),
        rows_(append<batch_row>(detail::greater(shape.max_rows, shape.most_rows))),
        slots_(append<std::int64_t>(detail::greater(shape.max_tokens, shape.most_tokens) * shape.groups)),
        positions_(append<std::int32_t>(detail::greater(shape.max_tokens, shape.most_tokens))),
        sink_positions_(append<std::int32_t>(detail::greater(shape.max_tokens, shape.most_tokens))),
        mass_(append<float>(detail::greater(shape.max_masses, shape.most_masses))),
        state_blocks_(append<block_id>(shape.state_parts > 0 ? static_cast<std::int64_t>(shape.blocks) : 0)),
        ancestors_(append<std::uint64_t>(detail::lesser(rows_.capacity * max_tree_drafts, positions_.capacity))),
        mask_positions_(append<std::int32_t>(positions_.capacity)),
        encoder_rows_(append<batch_row>(rows_.capacity)),
        places_(append<layer_place>(std::ssize(shape.places))),
        words_(detail::cuda::allocate_on_device<std::int32_t>(size_)),
        pool_(shape.memory.data()) {
    using detail::cuda::check;
    if (shape.memory.empty()) pool_ = allocate_pool(shape);
    detail::cuda::require_reachable(pool_, "the cache's memory");
    if (shape.summary_bytes > 0) allocate_summaries(shape);
    constexpr const char* failure = "could not set up the cache's tables";
    check(cudaMemset(words_.get(), 0, static_cast<std::size_t>(size_) * sizeof(std::int32_t)), failure);
    check(cudaMemset(data(slots_), no_slot, static_cast<std::size_t>(slots_.capacity) * sizeof(std::int64_t)), failure);
    check(cudaMemcpy(data(places_), shape.places.data(), shape.places.size_bytes(), cudaMemcpyHostToDevice), failure);
    check(cudaStreamSynchronize(nullptr), failure);  // the engine's stream need not wait for the default one
  }

  [[nodiscard]] std::byte* pool() const noexcept { return pool_; }
  [[nodiscard]] const std::int32_t* table_words() const noexcept { return words_.get(); }
  [[nodiscard]] const layer_place* places() const noexcept { return data(places_); }
  [[nodiscard]] std::byte* summaries() const noexcept { return summaries_.get(); }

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
    copy_blocks(plan, stream);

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
    replace(state_blocks_, plan.state_blocks, 0, edits);
    replace(ancestors_, plan.ancestors, 0, edits);
    replace(mask_positions_, plan.mask_positions, 0, edits);
    replace(encoder_rows_, plan.encoder_rows, 0, edits);
    edits.flush();

    stream_ = stream;
    mass_.used_bytes = static_cast<std::size_t>(plan.masses) * sizeof(float);
    if (plan.masses > 0)
      detail::cuda::check(cudaMemsetAsync(data(mass_), 0, mass_.used_bytes, stream), "could not clear block_mass");
    batch_view batch = padded(static_cast<int>(plan.rows.size()), std::ssize(plan.positions));
    batch.block_mass = {data(mass_), plan.masses};
    batch.state_blocks = {data(state_blocks_), std::ssize(plan.state_blocks)};
    batch.ancestors = {data(ancestors_), std::ssize(plan.ancestors)};
    batch.mask_positions = {data(mask_positions_), std::ssize(plan.mask_positions)};
    batch.encoder_rows = {data(encoder_rows_), std::ssize(plan.encoder_rows)};
    batch.selective_tokens = detail::selective_tokens_of(plan);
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
            .block_mass = {data(mass_), mass_.capacity},
            .state_parts = state_parts_,
            .state_blocks = {data(state_blocks_), state_blocks_.capacity},
            .ancestors = {data(ancestors_), tokens > rows ? detail::lesser(tokens, ancestors_.capacity) : 0},
            .mask_positions = {data(mask_positions_), tokens},
            .encoder_rows = {data(encoder_rows_), rows}};
  }

  /// For the tiers. Their copies run on a stream of their own, behind a `mark`. Only the thread that asked for a copy
  /// waits for it.
  friend detail::device_link link_to(cuda_backend& backend) {
    namespace cuda = detail::cuda;
    const auto copy = [side = cuda::transfer_stream()](const detail::fence& after, std::byte* to, const std::byte* from,
                                                       std::size_t bytes) {
      side.run(after, [&](cudaStream_t stream) {
        cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "could not transfer a block");
      });
    };
    return {[&backend] { return detail::fence(backend.mark()); }, copy};
  }

  /// For the tiers: see `pool_description::summarize`.
  template <class View>
  friend auto summarizer_of(const cuda_backend& /*backend*/, const View& view) {
    return [side = detail::cuda::transfer_stream(), view](const detail::fence& after, int group, block_id block,
                                                          int tokens) {
      side.run(after, [&](cudaStream_t stream) {
        detail::for_each_summarized(view, group, tokens, [&](const typename View::layer_type& layer, int runs) {
          const std::int64_t first_slot = std::int64_t{index_of(block)} * layer.block_size;
          detail::cuda::launch_summaries(layer, {.first = first_slot, .count = runs * summary_tokens}, stream);
        });
      });
    };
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

  [[nodiscard]] std::byte* allocate_pool(const backend_shape& shape) {
    const std::size_t fast_bytes = (shape.blocks - shape.slow_blocks) * shape.block_bytes;
    if (shape.slow_blocks > 0) {
      split_ = {fast_bytes, shape.slow_blocks * shape.block_bytes};
      return split_.data();
    }
    owned_ = detail::cuda::allocate_on_device<std::byte>(static_cast<std::int64_t>(fast_bytes));
    return owned_.get();
  }

  void allocate_summaries(const backend_shape& shape) {
    for (const layer_place& place : shape.places) {
      detail::require(place.summary_bytes == 0 || place.heads.head_size <= detail::cuda::widest_summarized_key,
                      "selective reading on CUDA needs a head_size (", place.heads.head_size, ") of at most ",
                      detail::cuda::widest_summarized_key);
    }
    summaries_ =
        detail::cuda::allocate_on_device<std::byte>(static_cast<std::int64_t>(shape.blocks * shape.summary_bytes));
  }

  static void launch_copies(array_ref<const block_copy> listed, std::byte* blocks, std::int64_t chunks,
                            cudaStream_t stream) {
    constexpr std::int64_t chunks_a_thread = 8;
    const auto width = detail::ceil_div(chunks, chunks_a_thread * detail::cuda::block_threads);
    detail::cuda::launch(detail::cuda::copy_blocks<uint4>,
                         {.blocks = dim3(static_cast<unsigned>(width), static_cast<unsigned>(listed.size())),
                          .threads = detail::cuda::block_threads},
                         stream, listed.data(), reinterpret_cast<uint4*>(blocks), chunks);
  }

  void copy_blocks(const step_plan& plan, cudaStream_t stream) {
    auto copies = copies_.write(stream, [&](array_ref<const block_copy> listed) {
      launch_copies(listed, pool_, block_chunks_, stream);
      if (summaries_) launch_copies(listed, summaries(), summary_chunks_, stream);
    });
    for (const block_copy& copy : plan.copies) copies.push(copy);
    copies.flush();  // a source may be among those that are then zeroed
    for (const block_id block : plan.zeroed_blocks) copies.push({detail::no_block, block});
    copies.flush();
  }

  // First, so that they outlast the device memory, whose release waits for the kernels that read them.
  detail::cuda::staging_ring<table_edit> edits_{1024};
  detail::cuda::staging_ring<block_copy> copies_{256};
  detail::cuda::mass_queue fetched_;

  int device_ = detail::cuda::current_device();
  std::int64_t block_chunks_;
  std::int64_t summary_chunks_;
  int groups_;
  int state_parts_;
  std::int64_t size_;  // in words
  region<batch_row> rows_;
  region<std::int64_t> slots_;
  region<std::int32_t> positions_;
  region<std::int32_t> sink_positions_;
  region<float> mass_;
  region<block_id> state_blocks_;
  region<std::uint64_t> ancestors_;
  region<std::int32_t> mask_positions_;
  region<batch_row> encoder_rows_;
  region<layer_place> places_;
  detail::cuda::device_memory<std::int32_t> words_;
  detail::cuda::device_memory<std::byte> owned_;
  detail::cuda::split_memory split_;
  detail::cuda::device_memory<std::byte> summaries_;
  std::byte* pool_;
  cudaStream_t stream_ = nullptr;
};
static_assert(mass_backend<cuda_backend> && whole_plan_backend<cuda_backend> && summary_backend<cuda_backend>);

}  // namespace kvcache
