#pragma once

#include <cstdint>

#include "kvcache/cuda/detail/kernel/subtile_list.cuh"
#include "kvcache/cuda/detail/kernel/warp_matrix.cuh"

namespace kvcache::detail::cuda {

/// The running softmax of a warp's queries, and their weighted values. `RereadsSubtiles` changes only how registers are
/// allocated. To avoid spills, prefill needs it on for codes narrower than 16 bits, and off for the others.
template <class Logits, class Values, int StepKeys, bool HasValueScales, features Features,
          bool RereadsSubtiles = false>
class warp_softmax {
  static constexpr bool takes_bias = Features >= features::bias;
  static constexpr int queries = Logits::lane_queries;
  static constexpr int subtiles = StepKeys / subtile_keys;
  static constexpr int subtile_columns = Logits::lane_columns / subtiles;

 public:
  /// The warp's queries start at the tile's `first_query`.
  __device__ warp_softmax(const attention_job& job, const piece& part, int first_query) noexcept
      : job_(job), piece_(part), first_query_(first_query) {
#pragma unroll
    for (float& maximum : maximum_) maximum = initial_maximum;
  }

  /// Turns the query-key products of step `number` into the weights for the values' codes, in place. `value_scale(key)`
  /// must be 0 for an absent key.
  template <class ValueScale>
  __device__ void weigh(Logits& logits, const subtile* step, int number, bool reports_mass,
                        [[maybe_unused]] ValueScale value_scale) noexcept {
    scale(logits);
    if (step->seen != coverage::plain) mask(logits, step);

    float greatest_scale = 0;
    if constexpr (HasValueScales) {
#pragma unroll
      for (int first = 0; first < StepKeys; first += warp_threads)
        greatest_scale = ::fmaxf(greatest_scale, ::fabsf(value_scale((first + lane_index()) % StepKeys)));
    }
    rescale_if_needed(logits, greatest_scale);
    for_each(logits, [&](float& logit, int query, int /*key*/) {
      logit = fast_exp2(logit - maximum_[query]);
      sum_[query] += logit;
    });
    if (reports_mass) report_mass(logits, number);
    if constexpr (HasValueScales) {
      const float inverse_scale = __fdividef(1, output_scale_);
#pragma unroll
      for (int column = 0; column < Logits::lane_columns; ++column) {
        const float factor = value_scale(Logits::column_of(column)) * inverse_scale;
#pragma unroll
        for (int query = 0; query < queries; ++query) {
          if (logits(query, column) != 0) logits(query, column) *= factor;  // a masked key's scale may be NaN
        }
      }
    }
  }

  [[nodiscard]] __device__ Values& values() noexcept { return values_; }
  /// The factor by which `values()` must be multiplied at the end.
  [[nodiscard]] __device__ float output_scale() const noexcept { return HasValueScales ? output_scale_ : 1; }
  [[nodiscard]] __device__ float maximum(int query) const noexcept { return maximum_[query]; }
  /// The sum of a query's weights. The whole warp must call this.
  [[nodiscard]] __device__ float sum(int query) const noexcept { return Logits::reduce(sum_[query], add()); }

 private:
  // Sums are rescaled only when a logit passes the running maximum by this much, which soon becomes rare.
  static constexpr float slack = 3;
  // A value's scale is folded into its weight, which is then rounded to 16 bits. So that small scales do not underflow,
  // all are divided by `output_scale_`, which is chosen to bring the largest so far to about this value.
  static constexpr float target_scale = 0x1p12F;

  /// Applies the scale and the soft cap. `__fmul_rn` keeps the multiplication from fusing with the later subtraction of
  /// the maximum, which would leave a huge logit far from its own, rounded, maximum.
  __device__ void scale(Logits& logits) const noexcept {
    for_each(logits, [&](float& logit, int /*query*/, int /*key*/) { logit = __fmul_rn(logit, job_.arguments.scale); });
    const float cap = job_.arguments.soft_cap;
    if (cap == 0) return;
    const float rate = __fdividef(2 * log2_e, cap);
    for_each(logits, [&](float& logit, int /*query*/, int /*key*/) {
      logit = cap - __fdividef(2 * cap, fast_exp2(logit * rate) + 1);
    });
  }

  /// How far a column of a subtile is from the lane's first.
  [[nodiscard]] __device__ static int offset_of(int column) noexcept {
    return Logits::column_of(column) - Logits::column_of(0);
  }

  /// Hides keys and adds the bias. The loop is not unrolled: few steps need it, and registers are scarce.
  __device__ void mask(Logits& logits, const subtile* step) const noexcept {
    static_assert(queries * Logits::lane_columns <= 64);
    std::uint64_t seen = 0;
#pragma unroll 1
    for (int query = queries - 1; query >= 0; --query) {
      const int in_tile = lesser(first_query_ + Logits::query_of(query), piece_.tile.queries - 1);
      if constexpr (RereadsSubtiles) reread_memory();
      position_range visible = takes_bias ? job_.visible_to(piece_.tile, in_tile, step->part)
                                          : job_.plainly_visible_to(piece_.tile, in_tile, step->part);
      if (Features == features::lists && piece_.is_scattered) visible = {0, INT32_MAX};
      std::uint32_t bits = 0;
#pragma unroll
      for (int column = 0; column < Logits::lane_columns; ++column) {
        const subtile& keys = step[column / subtile_columns];
        const int key = Logits::column_of(column % subtile_columns);
        bits |= (keys.has(key) && visible.contains(keys.position + key) ? 1U : 0U) << column;
      }
      if (takes_bias && job_.has_tree(piece_.tile.row)) bits &= on_path(job_.path_of(piece_.tile, in_tile), step);
      if (takes_bias && !job_.arguments.bias.empty())
        bits &= ~add_bias(logits, query, {job_, piece_.tile, in_tile, step->part}, step, bits);
      seen = seen << Logits::lane_columns | bits;
    }
    for_each(logits, [&](float& logit, int query, int key) {
      logit = (seen >> (query * Logits::lane_columns + key) & 1U) != 0 ? logit : -INFINITY;
    });
  }

  /// A bit for each of the lane's columns that a path through a tree of drafts sees.
  [[nodiscard]] __device__ std::uint32_t on_path(const tree_path& path, const subtile* step) const noexcept {
    std::uint32_t bits = 0;
#pragma unroll 1
    for (int index = subtiles - 1; index >= 0; --index) {
      const auto seen = static_cast<std::uint32_t>(
          path.sees(step[index].position + Logits::column_of(0), job_.span, piece_.tile.row.retention));
#pragma unroll
      for (int column = subtile_columns - 1; column >= 0; --column)
        bits = bits << 1U | (seen >> offset_of(column) & 1U);
    }
    return bits;
  }

  /// Adds the bias to one of the lane's queries, in the columns that have a bit in `wanted`. Returns a bit for each
  /// column that the mask hides.
  [[nodiscard]] __device__ static std::uint32_t add_bias(Logits& logits, int query, const query_bias& bias,
                                                         const subtile* step, std::uint32_t wanted) noexcept {
    std::uint32_t hidden = 0;
#pragma unroll
    for (int first = 0; first < Logits::lane_columns; first += subtile_columns) {
      const auto add_to = [&](int column, float value) {
#pragma unroll
        for (int i = 0; i < queries; ++i) {
          float& logit = logits(i, first + column);
          logit = i == query ? logit + value : logit;
        }
      };
      const std::int32_t position = step[first / subtile_columns].position + Logits::column_of(0);
      hidden |= bias.apply<subtile_columns>(position, wanted >> first, offset_of, add_to) << first;
    }
    return hidden;
  }

  /// Raises the running maxima and the output scale, if this step's weights would otherwise be too large.
  __device__ void rescale_if_needed(Logits& logits, float greatest_scale) noexcept {
    float greatest[queries];
    bool is_needed = HasValueScales && greatest_scale > output_scale_ * (1.5F * target_scale);
#pragma unroll
    for (int query = 0; query < queries; ++query) {
      greatest[query] = logits(query, 0);
#pragma unroll
      for (int key = 1; key < Logits::lane_columns; ++key)
        greatest[query] = ::fmaxf(greatest[query], logits(query, key));
      is_needed |= greatest[query] - slack > maximum_[query];
    }
    if (__any_sync(all_lanes, is_needed ? 1 : 0) == 0) return;

    float scale_correction = 1;
    if constexpr (HasValueScales) {
      const float raised = ::fmaxf(output_scale_, reduce_across<1, 16>(greatest_scale, take_greater()) / target_scale);
      scale_correction = raised == output_scale_ ? 1 : __fdividef(output_scale_, raised);
      output_scale_ = raised;
    }
#pragma unroll
    for (int query = 0; query < queries; ++query) {
      const float maximum = Logits::reduce(::fmaxf(maximum_[query], greatest[query]), take_greater());
      const float correction = fast_exp2(maximum_[query] - maximum);
      maximum_[query] = maximum;
      sum_[query] *= correction;
#pragma unroll
      for (int column = 0; column < Values::lane_columns; ++column)
        values_(query, column) *= correction * scale_correction;
    }
  }

  /// Records each subtile's sum of weights in its bin of attention mass.
  __device__ void report_mass(Logits& weights, int number) const noexcept {
    // The lanes that share a query each keep the sum of one subtile, so that they can record them in parallel.
    const int own_subtile = Logits::column_of(0) / (8 / subtiles) % subtiles;
    float sums[queries]{};
#pragma unroll
    for (int i = 0; i < queries * subtiles; ++i) {
      float sum = 0;
#pragma unroll
      for (int key = 0; key < subtile_columns; ++key)
        sum += weights(i / subtiles, i % subtiles * subtile_columns + key);
      sum = Logits::reduce(sum, add());
      if (i % subtiles == own_subtile) sums[i / subtiles] = sum;
    }
    if (Logits::column_of(0) % (8 / subtiles) != 0) return;
    const key_step step = piece_.template step<StepKeys>(number);
#pragma unroll 1
    for (int own = 0; own < queries && first_query_ + Logits::query_of(own) < piece_.tile.queries; ++own) {
      const query_place place = job_.place_of(piece_.tile, first_query_ + Logits::query_of(own));
      job_.bins.record(piece_.tile.row, job_.first_bin(piece_.tile, place), step.part,
                       step.first + own_subtile * subtile_keys, pick(maximum_, own), pick(sums, own));
    }
  }

  /// Returns `values[index]` by selection, since indexing with a variable would move the array out of registers.
  [[nodiscard]] __device__ static float pick(const float (&values)[queries], int index) noexcept {
    float picked = values[0];
#pragma unroll
    for (int i = 1; i < queries; ++i) picked = i == index ? values[i] : picked;
    return picked;
  }

  const attention_job& job_;
  const piece& piece_;
  int first_query_;
  Values values_;
  float maximum_[queries];
  float sum_[queries]{};  // over this lane's keys
  float output_scale_ = 1e-34F;
};

}  // namespace kvcache::detail::cuda
