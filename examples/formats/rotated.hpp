#pragma once

#include <cstddef>
#include <kvcache/core/host_device.hpp>

namespace formats {

/// Another grouped format after a Hadamard rotation of each 64 channels, which spreads an outlier over them
/// all. llama.cpp rotates the queries and the output instead of decoding; the result is the same.
template <class Format>
struct rotated {
  static constexpr int channels = 64;
  static constexpr int groups = channels / Format::channels;
  using parts = float[std::size_t{groups}][std::size_t{Format::channels}];
  struct code {
    typename Format::code codes[std::size_t{groups}];
  };

  KVCACHE_HOST_DEVICE static code encode(const float (&values)[channels]) noexcept {
    float turned[channels];
    for (int i = 0; i < channels; ++i) turned[i] = values[i];
    rotate(turned);
    parts cut;
    for (int i = 0; i < channels; ++i) cut[i / Format::channels][i % Format::channels] = turned[i];
    code result;
    for (int group = 0; group < groups; ++group) result.codes[group] = Format::encode(cut[group]);
    return result;
  }

  KVCACHE_HOST_DEVICE static void decode(const code& stored, float (&values)[channels]) noexcept {
    parts cut;
    for (int group = 0; group < groups; ++group) Format::decode(stored.codes[group], cut[group]);
    for (int i = 0; i < channels; ++i) values[i] = cut[i / Format::channels][i % Format::channels];
    rotate(values);
  }

 private:
  /// It is its own inverse. Three rounds of four-point transforms, each halved.
  KVCACHE_HOST_DEVICE static void rotate(float (&values)[channels]) noexcept {
    for (int gap = 1; gap < channels; gap *= 4) {
      for (int first = 0; first < channels; first += 4 * gap) {
        for (int i = first; i < first + gap; ++i) {
          float& a = values[i];
          float& b = values[i + gap];
          float& c = values[i + 2 * gap];
          float& d = values[i + 3 * gap];
          const float sums[] = {a + b, a - b, c + d, c - d};
          a = (sums[0] + sums[2]) / 2;
          b = (sums[1] + sums[3]) / 2;
          c = (sums[0] - sums[2]) / 2;
          d = (sums[1] - sums[3]) / 2;
        }
      }
    }
  }
};

}  // namespace formats
