#pragma once

#include <cstdint>
#include <kvcache/core/config.hpp>
#include <kvcache/cpu/cpu_context.hpp>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace bench {

enum class layout : std::uint8_t { own, flashinfer_nhd, flashinfer_hnd, vllm };

struct workload_spec {
  int query_heads = 32;
  int kv_heads = 8;
  int head_size = 128;
  std::vector<int> lengths{4096};
  int new_tokens = 1;  ///< In each sequence: 1 is a decode step.

  std::string format = "f16";
  int latent_size = 0;    ///< If not 0, attention is latent, in f16.
  int shared_tokens = 0;  ///< All sequences are forks of a prefix of this length.
  int block_size = 0;
  layout tensors = layout::own;  ///< The others are views over an engine's f16 tensors, of one sequence.
  float read_share = 1;          ///< Below 1, the new tokens read selectively.
  int chosen_tokens = 0;         ///< If not 0, each new token reads only so many, at random.
  int chosen_run = 1;            ///< It reads them in runs of this length.
  kvcache::block_layout blocks = kvcache::block_layout::native;

  [[nodiscard]] int value_size() const { return latent_size != 0 ? latent_size : head_size; }
  [[nodiscard]] double flops() const;
};

/// [token][head][channel]. Keys and values repeat if the sequences are longer. Those left empty are unit noise.
struct workload_data {
  std::span<const float> keys{};
  std::span<const float> values{};
  std::span<const float> queries{};
};

/// One batch over shuffled blocks, in as many layers as it takes to outgrow every cache of the CPU.
class workload {
 public:
  virtual ~workload() = default;

  /// Seconds a layer.
  [[nodiscard]] virtual double time_attend(kvcache::cpu_context& cpu) = 0;
  [[nodiscard]] virtual double time_write(kvcache::cpu_context& cpu) = 0;

  /// From now on `attend` reports mass, as for a budget, or does not.
  virtual void report_mass(bool is_on) = 0;
  /// From now on `attend` reads every key, or as the spec says.
  virtual void read_in_full(bool is_on) = 0;

  /// What `attend` must read in each layer.
  [[nodiscard]] virtual double layer_bytes() const = 0;
  [[nodiscard]] virtual std::span<const float> output() const = 0;
};

inline const std::vector<std::string> formats{"f16", "bf16", "int8", "fp8-e4m3", "fp8-e5m2", "int4", "f32"};

[[nodiscard]] std::unique_ptr<workload> make_workload(const workload_spec& spec, kvcache::cpu_context& cpu,
                                                      const workload_data& data = {});

}  // namespace bench
