#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "support.cuh"

namespace bench {

struct contender {
  std::string name;
  std::function<void(int layer)> run;
};

/// Each thread reads `Loads` chunks, all in flight at once.
template <unsigned Loads>
__global__ void read_all(uint4* chunks) {
  uint4* mine = chunks + std::size_t{blockIdx.x} * blockDim.x * Loads + threadIdx.x;
  unsigned folded = 0;
#pragma unroll
  for (std::size_t i = 0; i < Loads; ++i) {
    const uint4 chunk = mine[i * blockDim.x];
    folded ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  if (folded == 0x1234'5678U) mine->x = 0;  // keeps the loads alive
}

/// Medians over the rounds.
struct race_result {
  double bytes_a_second = 0;    ///< That the card reads.
  std::vector<double> seconds;  ///< [contender], for a layer
  std::vector<double> speeds;   ///< [contender]: its time ÷ the first one's in the same round
};

/// Times contenders in turns, and the card's bandwidth with them.
class race {
 public:
  race(cudaStream_t stream, std::int64_t probe_bytes, int rounds, int repeats)
      : stream_(stream), rounds_(rounds), repeats_(repeats), probe_(noise<kvcache::half>(probe_bytes / 2, 1, stream)) {
    for (const auto& pattern :
         {std::pair(&read_all<2>, 2U), std::pair(&read_all<4>, 4U), std::pair(&read_all<16>, 16U)}) {
      const dim3 blocks(static_cast<unsigned>(probe_.span().size_bytes() / sizeof(uint4) / 256 / pattern.second));
      reads_.emplace_back(stream, [&] {
        kvcache::detail::cuda::launch(pattern.first, {.blocks = blocks, .threads = 256}, stream,
                                      reinterpret_cast<uint4*>(probe_.data()));
      });
    }
  }

  [[nodiscard]] race_result run(const std::vector<contender>& contenders, int layers) const {
    std::deque<replay> replays;
    for (const contender& one : contenders) {
      replays.emplace_back(stream_, [&] {
        for (int layer = 0; layer < layers; ++layer) one.run(layer);
      });
    }
    std::vector<double> bandwidths;
    std::vector<std::vector<double>> times(replays.size());
    std::vector<std::vector<double>> speeds(replays.size());
    for (int round = 0; round < rounds_; ++round) {
      bandwidths.push_back(bandwidth());
      for (std::size_t i = 0; i < replays.size(); ++i) {
        times[i].push_back(replays[i].seconds(repeats_) / layers);
        speeds[i].push_back(times[i].back() / times[0].back());
      }
    }
    race_result result{median(bandwidths), {}, {}};
    for (std::size_t i = 0; i < replays.size(); ++i) {
      result.seconds.push_back(median(times[i]));
      result.speeds.push_back(median(speeds[i]));
    }
    return result;
  }

 private:
  /// The best of several ways to read memory.
  [[nodiscard]] double bandwidth() const {
    double least = HUGE_VAL;
    for (const replay& read : reads_) least = std::min(least, read.seconds(repeats_));
    return static_cast<double>(probe_.span().size_bytes()) / least;
  }

  [[nodiscard]] static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
  }

  cudaStream_t stream_;
  int rounds_;
  int repeats_;
  device_array<kvcache::half> probe_;
  std::deque<replay> reads_;
};

/// Runs a contender on layer 0, into an output of NaN, and returns its relative error.
inline double error_of(const contender& one, const device_array<kvcache::half>& output,
                       const std::vector<float>& exact) {
  must(cudaMemset(output.data(), 0xFF, output.span().size_bytes()));
  must(cudaDeviceSynchronize());
  one.run(0);
  const std::vector<kvcache::half> values = output.download();
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double difference = static_cast<float>(values[i]) - exact[i];
    error += difference * difference;
    size += double{exact[i]} * exact[i];
  }
  return std::sqrt(error / size);
}

}  // namespace bench
