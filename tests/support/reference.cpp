#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <map>

namespace test {
namespace {

float to_precision(float value, int digits, int min_exponent, bool upward = false) {
  int exponent = 0;
  std::frexp(value, &exponent);
  const double step = std::ldexp(1.0, std::max(exponent, min_exponent) - digits);
  return static_cast<float>((upward ? std::ceil(value / step) : std::nearbyint(value / step)) * step);
}

float largest_of(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

std::vector<float> as_sealed(std::span<const float> channel, number format) {
  const auto [least, most] = std::minmax_element(channel.begin(), channel.end());
  const bool is_wide = format == number::int8;
  float step = to_precision((*most - *least) / 15, 11, -13, true);
  float centre = to_precision(*least + 8 * step, 11, -13);
  if (is_wide) {
    centre = std::clamp(to_precision((*least + *most) / 2, 4, -5), -448.0F, 448.0F);
    step = to_precision(std::max(*most - centre, centre - *least) / 127, 4, -13, true);
  }
  std::vector<float> stored(channel.begin(), channel.end());
  for (float& value : stored) {
    const float code = step > 0 ? std::nearbyint((value - centre) / step) : 0;
    value = (is_wide ? code : std::clamp(code, -8.0F, 7.0F)) * step + centre;
  }
  return stored;
}

std::vector<float> as_ggml_groups(std::span<const float> row, number format) {
  std::vector<float> stored;
  for (; !row.empty(); row = row.subspan(32)) {
    const auto group = row.first(32);
    const float extreme =
        *std::max_element(group.begin(), group.end(), [](float a, float b) { return std::abs(a) < std::abs(b); });
    const float scale = format == number::q8_0 ? std::abs(extreme) / 127 : extreme / -8;
    for (const float value : group) {
      const float steps = scale == 0 ? 0 : value * (1 / scale);
      const float code = format == number::q8_0 ? std::round(steps) : std::min(15.0F, std::floor(steps + 8.5F)) - 8;
      stored.push_back(code * to_precision(scale, 11, -13));
    }
  }
  return stored;
}

}  // namespace

std::vector<float> as_stored(std::span<const float> row, number format) {
  if (format == number::q8_0 || format == number::q4_0) return as_ggml_groups(row, format);
  const std::map<number, float> limits{
      {number::int8, 127}, {number::int4, 8}, {number::e4m3, 448}, {number::e5m2, 57344}};
  float scale = limits.contains(format) ? to_precision(largest_of(row) / limits.at(format), 8, -125, true) : 0;
  if (format == number::int8) scale = to_precision(largest_of(row) / 127, 4, -19, true);
  if (format == number::int4 && std::count(row.begin(), row.end(), -largest_of(row)) == 0) scale = -scale;
  std::vector<float> stored(row.begin(), row.end());
  for (float& value : stored) {
    if (format == number::f16 || format == number::grouped) value = to_precision(value, 11, -13);
    if (format == number::bf16) value = to_precision(value, 8, -125);
    if (format == number::unscaled_e4m3) value = std::clamp(to_precision(value, 4, -5), -448.0F, 448.0F);
    if (scale == 0) continue;
    if (format == number::e4m3) value = to_precision(value / scale, 4, -5) * scale;
    if (format == number::e5m2) value = to_precision(value / scale, 3, -13) * scale;
    if (format == number::int8) value = std::nearbyint(value / scale) * scale;
    if (format == number::int4) value = std::min(7.0F, std::nearbyint(value / scale)) * scale;
  }
  return stored;
}

void seal(std::vector<float>& keys, int count, int block_size, int channels, number format) {
  std::vector<float> column(static_cast<std::size_t>(block_size));
  const auto stride = static_cast<std::size_t>(channels);
  for (int index = 0; index < count / block_size * channels; ++index) {
    float* first = keys.data() + std::ptrdiff_t{index / channels} * block_size * channels + index % channels;
    for (std::size_t token = 0; token < column.size(); ++token) column[token] = first[token * stride];
    column = as_sealed(column, format);
    for (std::size_t token = 0; token < column.size(); ++token) first[token * stride] = column[token];
  }
}

std::vector<int> seen_by(int position, int layer_window, int sinks, int window, int layer_chunk) {
  std::vector<int> kept;
  for (int key = 0; key <= position; ++key) {
    if (window == 0 || key < sinks || key > position - window) kept.push_back(key);
  }
  if (layer_window != 0 && std::ssize(kept) > layer_window) kept.erase(kept.begin(), kept.end() - layer_window);
  if (layer_chunk == 0) return kept;
  const int renumbered = static_cast<int>(kept.size()) - 1;
  std::erase_if(kept,
                [&](int key) { return key / layer_chunk != (key < sinks ? renumbered : position) / layer_chunk; });
  return kept;
}

void reference_softmax::add(std::span<const float> query, std::span<const float> key, std::span<const float> value,
                            double bias) {
  double logit = 0;
  for (std::size_t i = 0; i < key.size(); ++i) logit += double{query[i]} * key[i];
  logit *= options_.scale != 0 ? options_.scale : 1 / std::sqrt(static_cast<double>(key.size()));
  if (options_.soft_cap != 0) logit = options_.soft_cap * std::tanh(logit / options_.soft_cap);
  logits_.push_back(bias == -HUGE_VAL ? bias : logit + bias);
  values_.push_back(value);
}

double reference_softmax::finish(std::vector<double>& outputs) const {
  const std::size_t first = outputs.size();
  outputs.resize(first + values_.front().size());
  const double largest = *std::max_element(logits_.begin(), logits_.end());
  if (largest == -HUGE_VAL) return options_.sink_logit != nullptr ? *options_.sink_logit : largest;
  double sum = options_.sink_logit != nullptr ? std::exp(*options_.sink_logit - largest) : 0;
  for (const double logit : logits_) sum += std::exp(logit - largest);

  for (std::size_t key = 0; key < logits_.size(); ++key) {
    if (logits_[key] == -HUGE_VAL) continue;
    const double weight = std::exp(logits_[key] - largest) / sum;
    for (std::size_t i = 0; i < values_[key].size(); ++i) outputs[first + i] += weight * values_[key][i];
  }
  return largest + std::log(sum);
}

double error_of(std::span<const float> found, std::span<const double> expected) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(found[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  if (error == 0) return 0;
  return std::isnan(error) ? HUGE_VAL : std::sqrt(error / size);
}

double log_sum_exp_error(float found, double expected) {
  if (found == expected) return 0;
  const double error = std::abs(found - expected) / std::max(1.0, std::abs(expected));
  return std::isnan(error) ? HUGE_VAL : error;
}

std::vector<float> noise(std::size_t count, std::uint64_t seed) {
  std::vector<float> values(count);
  for (float& value : values) {
    seed = mix(seed, 1);
    const std::uint64_t sum = (seed & 0xFFFFFU) + ((seed >> 20U) & 0xFFFFFU) + ((seed >> 40U) & 0xFFFFFU);
    value = static_cast<float>(sum) * 0x1p-19F - 3;  // three uniform numbers
  }
  return values;
}

}  // namespace test
