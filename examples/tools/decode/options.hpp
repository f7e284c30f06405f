#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "policies/flags.hpp"

namespace decode {

struct options {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";
  std::vector<std::string> prompts;
  std::optional<std::string> system;
  bool raw = false;

  std::size_t max_tokens = 128;
  bool ignore_eos = false;
  double temperature = 0;
  std::uint32_t seed = 0;

  std::string backend = "cpu";
  std::string storage = "f16";
  policies::eviction_choice eviction;
  double pool_mib = 512;
  double slow_mib = 0;
  std::string slow_dir;
  std::size_t chunk = 256;
  int threads = 0;

  std::size_t drafts = 0;
  kvcache::selective_reading reading;
  bool no_cache = false;

  double host_mib = 0;
  std::string cache_dir;
  double disk_mib = 4096;
  std::string remote;

  std::vector<std::size_t> sweep;
  std::vector<std::string> swept_storage{"f16", "int8", "fp8-e4m3", "int4"};
  bool json = false;

  [[nodiscard]] bool has_tiers() const { return host_mib > 0 || !cache_dir.empty() || !remote.empty(); }
};

[[nodiscard]] inline std::size_t bytes_of(double mib) { return static_cast<std::size_t>(mib * (1U << 20U)); }

/// Exits after printing the help or a usage error.
[[nodiscard]] options parse_options(int argc, char** argv);

}  // namespace decode
