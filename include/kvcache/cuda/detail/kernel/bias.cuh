#pragma once

// How the attention kernels read a mask and ALiBi's slopes.

#include <cstdint>

#include "kvcache/cuda/detail/kernel/attention_job.cuh"

namespace kvcache::detail::cuda {

/// Bit i is set if `first + i` is in `range`, for each i below `Keys`.
template <int Keys>
[[nodiscard]] __device__ unsigned bits_within(position_range range, int first) noexcept {
  const auto below = [&](int key) { return (1U << lesser(greater(key - first, 0), Keys)) - 1; };
  return below(range.end) & ~below(range.begin);
}

/// Value i becomes the mask's at position `first + offset(i)` if bit i of `wanted` is set. The others are left alone.
template <int Keys, class Offset>
__device__ void read_mask(float (&values)[Keys], const logit_bias& bias, query_place place, std::int32_t first,
                          unsigned wanted, Offset offset) noexcept {
  bias.mask.visit(place.token, place.head, [&](const auto* row) {
#pragma unroll
    for (int i = 0; i < Keys; ++i) {
      if ((wanted >> i & 1U) != 0) values[i] = static_cast<float>((row + first)[offset(i)]);
    }
  });
}

/// What a mask does to some keys.
struct mask_summary {
  unsigned seen = 0;    ///< A bit for each key that some query sees.
  bool is_zero = true;  ///< The mask changes no logit.
};

/// Summarizes the mask over the `Keys` keys from position `first` on, skipping any with no bit in `present`. The tile's
/// queries may be divided among `sharers` threads, each of which passes its own index as `share`.
template <int Keys>
[[nodiscard]] __device__ mask_summary summarize_mask(const attention_job& job, const query_tile& tile, key_part part,
                                                     std::int32_t first, unsigned present, int share = 0,
                                                     int sharers = 1) noexcept {
  const logit_bias& bias = job.arguments.bias;
  const int stride = bias.mask.strides.head == 0 ? job.group_size : 1;  // one query per token, if heads share the mask
  mask_summary summary;
#pragma unroll 1
  for (int next = share * stride; next < tile.queries + stride - 1 && (summary.seen != present || summary.is_zero);
       next += sharers * stride) {
    const int query = lesser(next, tile.queries - 1);
    const unsigned wanted = present & bits_within<Keys>(job.visible_to(tile, query, part), first);
    float values[Keys]{};
    read_mask(values, bias, job.place_of(tile, query), first, wanted, [](int i) { return i; });
#pragma unroll
    for (int i = 0; i < Keys; ++i) {
      summary.seen |= values[i] <= hiding_mask_value ? 0 : wanted & 1U << i;
      summary.is_zero &= values[i] == 0;
    }
  }
  return summary;
}

/// What is added to the logits of one of a tile's queries, in base 2.
class query_bias {
 public:
  __device__ query_bias(const attention_job& job, const query_tile& tile, int query, key_part part) noexcept
      : bias_(job.arguments.bias),
        place_(job.place_of(tile, query)),
        position_(tile.row.cache_position(job.token_of(tile, query))),
        mask_factor_(bias_.mask_factor(place_.head) * log2_e),
        distance_factor_(bias_.distance_factor(place_.head) * log2_e) {
    if (is_sinks(part)) position_ = tile.row.retention.sink_position(position_);
  }

  /// Makes the distance to one key that between the depth positions of a path through a tree of drafts.
  __device__ void follow(const tree_path& path, std::int32_t key, key_part part, token_retention retention) noexcept {
    position_ = (is_sinks(part) ? retention.sink_position(path.position) : path.position) + key - path.position_of(key);
  }

  /// Calls `add(i, bias)` for the key at each position `first + offset(i)`, and returns a bit for each key that the
  /// mask hides. The bias is meaningless for a hidden key, and for a key with no bit in `wanted`.
  template <int Keys, class Offset, class Add>
  [[nodiscard]] __device__ unsigned apply(std::int32_t first, unsigned wanted, Offset offset, Add add) const noexcept {
    float values[Keys]{};
    if (bias_.has_mask()) read_mask(values, bias_, place_, first, wanted, offset);
    const auto distance = static_cast<float>(position_ - first);
    unsigned hidden = 0;
#pragma unroll
    for (int i = 0; i < Keys; ++i) {
      hidden |= values[i] <= hiding_mask_value ? 1U << i : 0;
      add(i, mask_factor_ * values[i] - distance_factor_ * ::fabsf(distance - static_cast<float>(offset(i))));
    }
    return hidden;
  }

 private:
  const logit_bias& bias_;
  query_place place_;
  std::int32_t position_;
  float mask_factor_;
  float distance_factor_;
};

}  // namespace kvcache::detail::cuda
