#pragma once

#include <cstdint>
#include <kvcache/core/ids.hpp>
#include <string>
#include <vector>

namespace replay {

/// What a trace's numbers count. The defaults are Mooncake's, which generated traces have too.
struct trace_units {
  int tokens_per_id = 512;
  double timestamp_ms = 1;  ///< The milliseconds in one unit of `timestamp`.
};

struct request {
  double arrival_ms = 0;
  int input_length = 0;
  int output_length = 0;
  /// One for each full run of `tokens_per_id`. They count up from 0, and are equal only if the whole prefix is.
  std::vector<std::int32_t> ids;
  int tokens_per_id = trace_units{}.tokens_per_id;

  /// A prompt with the same prefixes, and then an answer. No token after the last id is ever in another's prefix.
  [[nodiscard]] std::vector<kvcache::token_id> tokens() const;
  [[nodiscard]] std::size_t cacheable_tokens() const { return ids.size() * static_cast<std::size_t>(tokens_per_id); }
};

using trace = std::vector<request>;

/// Reads Mooncake's JSON lines. Throws with the number of a bad line.
[[nodiscard]] trace read_trace(const std::string& path, const trace_units& units);

/// Requests that arrive together keep their order.
[[nodiscard]] trace by_arrival(const trace& requests);

inline const std::vector<std::string> workload_names{"chat", "agents", "documents", "scan", "shifting", "h200"};

/// The same on every machine, for one seed.
[[nodiscard]] trace generate(const std::string& workload, std::uint32_t seed);

}  // namespace replay
