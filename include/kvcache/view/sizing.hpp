#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/core/layer_groups.hpp"
#include "kvcache/table/detail/bookkeeping.hpp"
#include "kvcache/view/detail/pool_layout.hpp"

namespace kvcache {

/// As in `cache_config`.
struct sizing_options {
  int block_size = 0;
  int rewind = sequence_limits().rewind;
  // These two matter only to the bookkeeping.
  int sequences = sequence_limits().sequences;
  int tokens = sequence_limits().tokens;

  selective_reading reading{};
};

/// The memory of one sequence. Scales are included. The first two fields count keys and values alone.
struct context_size {
  std::uint64_t bytes_per_token = 0;  ///< In all layers, while no window is full.
  std::uint64_t bytes = 0;            ///< Of the tokens that its next query sees.
  /// The most that it takes of a pool as it decodes: whole blocks, the rewind margin, staged keys, and all that
  /// follows. While a prompt is read, layers with a window hold its chunk too.
  std::uint64_t pool_bytes = 0;
  std::uint64_t index_bytes = 0;    ///< Of the index entries among the tokens that its next query sees.
  std::uint64_t state_bytes = 0;    ///< Of its states. Each checkpoint and each draft takes as much again.
  std::uint64_t summary_bytes = 0;  ///< With selective reading, the room for key summaries that its blocks have.
};

namespace detail {

[[nodiscard]] constexpr std::uint64_t add_product(std::uint64_t sum, std::uint64_t a, std::uint64_t b) {
  require(a == 0 || b <= (UINT64_MAX - sum) / a, "the size overflows 64 bits");
  return sum + a * b;
}

template <class Storage>
class bookkeeping_estimate {
 public:
  KVCACHE_CONSTEXPR bookkeeping_estimate(const model_shape& model, sizing_options options)
      : limits_{options.sequences, options.tokens, options.rewind},
        layout_(layer_groups(model).places(), options.block_size, block_layout::head_major),
        groups_(model, layout_.staging_parts()) {
    validate(limits_);
  }

  [[nodiscard]] KVCACHE_CONSTEXPR std::uint64_t bytes_for(std::uint64_t pool_bytes) const {
    require_between("pool_bytes", pool_bytes, 0, std::uint64_t{1} << 62U);
    // A larger pool than one cache can have takes several.
    const std::uint64_t blocks = greater(pool_bytes / layout_.block_bytes(), 1);
    const std::uint64_t caches = ceil_div(blocks, max_blocks);
    const bookkeeping sizes{kinds_of(groups_), static_cast<std::int64_t>(blocks / caches),
                            static_cast<std::int64_t>(layout_.block_bytes()), layout_.block_size(), limits_};
    return add_product(0, caches, static_cast<std::uint64_t>(sizes.bytes()));
  }

 private:
  sequence_limits limits_;
  pool_layout<Storage> layout_;
  layer_groups groups_;
};

}  // namespace detail

/// This and the calls below work at compile time too, where std::vector does.
template <storage_policy Storage>
[[nodiscard]] KVCACHE_CONSTEXPR context_size size_of_context(const model_shape& model, std::uint64_t tokens,
                                                             sizing_options options = {}) {
  using detail::ceil_div;
  const auto count = [](auto number) { return static_cast<std::uint64_t>(number); };
  detail::require_between("tokens", tokens, 1, detail::longest_sequence);
  detail::require_between("rewind", options.rewind, 0, detail::longest_sequence);
  const detail::pool_layout<Storage> layout(layer_groups(model).places(), options.block_size, block_layout::head_major);
  const layer_groups groups(model, layout.staging_parts());
  const std::uint64_t block_size = count(layout.block_size());
  const auto tokens_kept = [&](const detail::layer_kind& kind) {
    return kind.keeps.tokens() != 0 ? count(kind.keeps.tokens()) : tokens;
  };

  std::uint64_t block_of_tokens = 0;  // the bytes of one in all layers
  std::uint64_t whole_blocks = 0;     // the bytes of those that the next query sees
  std::uint64_t rest = 0;             // the bytes of the tokens left over, times the block size
  context_size size;
  for (const layer_place& place : layout.places()) {
    const std::uint64_t bytes = count(layout.key_bytes(place));
    const std::uint64_t seen =
        detail::lesser(tokens, tokens_kept(kinds_of(groups)[static_cast<std::size_t>(place.kind)]));
    block_of_tokens += bytes;
    whole_blocks = detail::add_product(whole_blocks, seen / block_size, bytes);
    rest += seen % block_size * bytes;

    const detail::index_layout index(place.index_keys, layout.block_size());
    size.index_bytes += seen / count(place.index_keys.tokens) * count(index.row_bytes() + index.scale_bytes());
    for (const state_shape state : {place.recurrent, place.convolution})
      size.state_bytes += count(state.rows) * count(state.row_bytes);
  }
  std::uint64_t blocks = count(layout.state_parts());
  for (const detail::layer_kind& kind : kinds_of(groups)) {
    blocks +=
        count(kind.groups) * detail::lesser(ceil_div(tokens, block_size),
                                            ceil_div(tokens_kept(kind) + count(options.rewind) - 1, block_size) + 1);
  }
  size.bytes_per_token = ceil_div(block_of_tokens, block_size);
  size.bytes = detail::add_product(whole_blocks, 1, ceil_div(rest, block_size));
  size.summary_bytes = detail::add_product(0, blocks, layout.summary_bytes(options.reading));
  size.pool_bytes = detail::add_product(size.summary_bytes, blocks, layout.block_bytes());
  return size;
}

/// What a cache with the default policies allocates besides its pool: the block tables, the prefix tree and a batch's
/// arrays. It is for CUDA, in host and device memory together; the CPU's back end takes less.
template <storage_policy Storage>
[[nodiscard]] KVCACHE_CONSTEXPR std::uint64_t bookkeeping_bytes(const model_shape& model, std::uint64_t pool_bytes,
                                                                sizing_options options = {}) {
  return detail::bookkeeping_estimate<Storage>(model, options).bytes_for(pool_bytes);
}

/// The `pool_bytes` to ask for, so that the pool and its bookkeeping together take at most `memory_bytes`.
template <storage_policy Storage>
[[nodiscard]] KVCACHE_CONSTEXPR std::uint64_t pool_that_fits(const model_shape& model, std::uint64_t memory_bytes,
                                                             sizing_options options = {}) {
  const detail::bookkeeping_estimate<Storage> estimate(model, options);
  std::uint64_t low = 0;
  for (std::uint64_t high = detail::lesser(memory_bytes, std::uint64_t{1} << 62U); high - low > high / 4096;) {
    const std::uint64_t middle = high - (high - low) / 2;
    if (estimate.bytes_for(middle) <= memory_bytes - middle) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

/// How many sequences of that length a pool holds at once, if they share no prefix. For an amount of memory, pass
/// `pool_that_fits`.
template <storage_policy Storage>
[[nodiscard]] KVCACHE_CONSTEXPR std::uint64_t sequences_that_fit(const model_shape& model, std::uint64_t tokens,
                                                                 std::uint64_t pool_bytes,
                                                                 sizing_options options = {}) {
  return pool_bytes / size_of_context<Storage>(model, tokens, options).pool_bytes;
}

}  // namespace kvcache
