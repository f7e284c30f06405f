#include "support/reference.hpp"

#include <algorithm>
#include <cmath>

#include "support/checks.hpp"

namespace test {
namespace {

float to_precision(float value, int digits, int least_exponent) {
  int exponent = 0;
  std::frexp(value, &exponent);
  const double step = std::ldexp(1.0, std::max(exponent, least_exponent) - digits);
  return static_cast<float>(std::nearbyint(value / step) * step);
}

}  // namespace

std::vector<float> as_stored(std::span<const float> row, number format) {
  float scale = 0;
  for (const float value : row) scale = std::max(scale, std::abs(value) / 127);
  std::vector<float> stored(row.begin(), row.end());
  for (float& value : stored) {
    if (format == number::f16) value = to_precision(value, 11, -13);
    if (format == number::bf16) value = to_precision(value, 8, -125);
    if (format == number::int8 && scale > 0) value = std::nearbyint(value / scale) * scale;
  }
  return stored;
}

std::vector<int> seen_by(int position, int layer_window, int sinks, int window) {
  std::vector<int> kept;
  for (int key = 0; key <= position; ++key) {
    if (window == 0 || key < sinks || key > position - window) kept.push_back(key);
  }
  if (layer_window != 0 && std::ssize(kept) > layer_window) kept.erase(kept.begin(), kept.end() - layer_window);
  return kept;
}

void reference_softmax::add(std::span<const float> query, std::span<const float> key, std::span<const float> value) {
  double logit = 0;
  for (std::size_t i = 0; i < key.size(); ++i) logit += double{query[i]} * key[i];
  logit *= options_.scale != 0 ? options_.scale : 1 / std::sqrt(static_cast<double>(key.size()));
  logits_.push_back(options_.soft_cap != 0 ? options_.soft_cap * std::tanh(logit / options_.soft_cap) : logit);
  values_.push_back(value);
}

double reference_softmax::finish(std::vector<double>& outputs) const {
  const double largest = *std::max_element(logits_.begin(), logits_.end());
  double sum = options_.sink_logit != nullptr ? std::exp(*options_.sink_logit - largest) : 0;
  for (const double logit : logits_) sum += std::exp(logit - largest);

  const std::size_t first = outputs.size();
  outputs.resize(first + values_.front().size());
  for (std::size_t key = 0; key < logits_.size(); ++key) {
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
  return std::isnan(error) ? HUGE_VAL : std::sqrt(error / size);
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
