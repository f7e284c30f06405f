#pragma once

// What the library should compute, written plainly and sharing no code with it.

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace test {

enum class number : std::uint8_t { f32, f16, bf16, int8, int4, e4m3, e5m2, grouped, unscaled_e4m3, q8_0, q4_0 };

[[nodiscard]] inline bool is_staged(number keys) { return keys == number::int8 || keys == number::int4; }

/// One head's values as a format gives them back.
std::vector<float> as_stored(std::span<const float> row, number format);

/// Quantizes the first `count` tokens of staged keys, [token][channel], a block at a time.
void seal(std::vector<float>& keys, int count, int block_size, int channels, number format);

/// The positions that a query sees, by renumbering the kept tokens as StreamingLLM does.
std::vector<int> seen_by(int position, int layer_window, int sinks = 0, int window = 0, int layer_chunk = 0);

struct softmax_options {
  double scale = 0;  // 0 is 1 / sqrt(width)
  double soft_cap = 0;
  const float* sink_logit = nullptr;
};

/// Attention for one query, in float64.
class reference_softmax {
 public:
  explicit reference_softmax(softmax_options options = {}) : options_(options) {}

  /// A `bias` of −∞ hides the key, whatever it holds.
  void add(std::span<const float> query, std::span<const float> key, std::span<const float> value, double bias = 0);
  /// Appends the output to `outputs`, and returns the log-sum-exp.
  double finish(std::vector<double>& outputs) const;

  /// A key's share of the attention, by the order of `add`.
  [[nodiscard]] double share(std::size_t key, double log_sum_exp) const {
    return logits_.at(key) == -HUGE_VAL ? 0 : std::exp(logits_[key] - log_sum_exp);
  }

 private:
  softmax_options options_;
  std::vector<double> logits_;
  std::vector<std::span<const float>> values_;
};

/// Relative L2 error; infinite if a value is NaN.
double error_of(std::span<const float> found, std::span<const double> expected);

/// Relative to the expected value, or to 1 if that is smaller; infinite if `found` is NaN.
double log_sum_exp_error(float found, double expected);

/// Folds a number into a well-scrambled hash.
inline std::uint64_t mix(std::uint64_t hash, std::int64_t number) {
  hash = (hash ^ static_cast<std::uint64_t>(number)) * 0xBF58'476D'1CE4'E5B9U + 1;
  hash = (hash ^ (hash >> 29U)) * 0x94D0'49BB'1331'11EBU;
  return hash ^ (hash >> 32U);
}

/// Unit noise that depends only on the seed.
std::vector<float> noise(std::size_t count, std::uint64_t seed);

}  // namespace test
