#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/manager/requests.hpp"

namespace kvcache {

/// One cache's statistics, and the labels to put on its samples. A label is a name and a value. The value may be any
/// UTF-8 text.
struct labeled_statistics {
  cache_statistics statistics{};
  std::vector<std::pair<std::string, std::string>> labels{};
};

namespace detail {

/// One cache's statistics, and its labels already formatted as `name="value",...`.
using metric_source = std::pair<const cache_statistics*, std::string>;

/// Prints each metric's HELP and TYPE lines once, followed by one sample for each source. A metric whose name ends in
/// `_total` is a counter, and any other is a gauge.
[[nodiscard]] inline std::string metrics_text(std::span<const metric_source> sources) {
  std::string text;
  const auto add = [&](std::string_view name, auto field, std::string_view help) {
    const std::string full = "kvcache_" + std::string(name);
    text += "# HELP " + full + " " + std::string(help) + "\n";
    text += "# TYPE " + full + (name.ends_with("_total") ? " counter\n" : " gauge\n");
    for (const auto& [statistics, labels] : sources) {
      text += full;
      if (!labels.empty()) text.append("{").append(labels).append("}");
      text.append(" ").append(std::to_string(statistics->*field)).append("\n");
    }
  };
  using all = cache_statistics;
  add("blocks", &all::blocks, "Blocks in the pool.");
  add("used_blocks", &all::used_blocks, "Blocks that live sequences or transfers hold.");
  add("idle_blocks", &all::idle_blocks, "Blocks that are cached for reuse.");
  add("free_blocks", &all::free_blocks, "Blocks that hold nothing.");
  add("sequences", &all::sequences, "Live sequences.");
  add("requests_total", &all::requests, "Admitted requests.");
  add("prompt_tokens_total", &all::prompt_tokens, "Prompt tokens of admitted requests.");
  add("cached_tokens_total", &all::cached_tokens, "Prompt tokens that were read from the cache.");
  add("written_tokens_total", &all::written_tokens, "Prompt tokens that were written to the cache.");
  add("reclaimed_blocks_total", &all::reclaimed_blocks, "Idle blocks that made room for others.");
  add("expired_blocks_total", &all::expired_blocks, "Idle blocks that outlived their time to live.");
  add("copied_blocks_total", &all::copied_blocks, "Shared blocks that were copied before a write.");
  add("dropped_blocks_total", &all::dropped_blocks, "Blocks that budgets dropped.");
  add("lost_events_total", &all::lost_events, "Events that found the queue full.");
  add("moved_blocks_total", &all::moved_blocks, "Blocks that moved between fast and slow memory.");
  return text;
}

[[nodiscard]] inline bool is_utf8(std::string_view text) noexcept {
  constexpr std::uint32_t min_codes[] = {0, 0, 0x80, 0x800, 0x10000};
  for (std::size_t at = 0; at < text.size();) {
    const auto lead = static_cast<std::uint8_t>(text[at++]);
    const int bytes = std::countl_one(lead);
    if (bytes == 1 || bytes > 4) return false;
    std::uint32_t code = lead & (0x7FU >> bytes);
    for (int read = 1; read < bytes; ++read, ++at) {
      if (at == text.size() || std::countl_one(static_cast<std::uint8_t>(text[at])) != 1) return false;
      code = code << 6U | (static_cast<std::uint8_t>(text[at]) & 0x3FU);
    }
    if (code < min_codes[bytes] || code > 0x10FFFF || (0xD800 <= code && code < 0xE000)) return false;
  }
  return true;
}

/// Formats labels as `name="value",...`. It sorts them and omits those with an empty value, because Prometheus ignores
/// both order and empty labels, and equal label sets must give equal text.
[[nodiscard]] inline std::string labels_text(std::vector<std::pair<std::string, std::string>> labels) {
  constexpr std::string_view name_characters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
  std::sort(labels.begin(), labels.end());
  std::string text;
  std::string_view last_name;
  for (const auto& [name, value] : labels) {
    require(!name.empty() && name.find_first_not_of(name_characters) == std::string::npos && name[0] > '9' &&
                !name.starts_with("__"),
            "the label name \"", name, "\" must be letters, digits and _, and not begin with a digit or __");
    require(std::exchange(last_name, name) != name, "the label ", name, " is given twice");
    require(is_utf8(value), "the value of the label ", name, " is not UTF-8");
    if (value.empty()) continue;
    text.append(text.empty() ? "" : ",").append(name).append("=\"");
    for (const char byte : value) {
      if (byte == '\\' || byte == '"' || byte == '\n') text += '\\';
      text += byte == '\n' ? 'n' : byte;
    }
    text += '"';
  }
  return text;
}

}  // namespace detail

/// Formats one cache's statistics in Prometheus's text format. `labels`, such as `model="a"`, is copied to every sample
/// without escaping.
[[nodiscard]] inline std::string prometheus_text(const cache_statistics& now, std::string_view labels = {}) {
  const detail::metric_source sources[] = {{&now, std::string(labels)}};
  return detail::metrics_text(sources);
}

/// Formats the statistics of any number of caches as one document, and escapes their labels. No two caches may have the
/// same labels.
template <class = void>  // a template, so that `prometheus_text({})` chooses the overload above
[[nodiscard]] std::string prometheus_text(const std::vector<labeled_statistics>& caches) {
  std::vector<detail::metric_source> sources;
  std::set<std::string> seen;
  for (const labeled_statistics& each : caches) {
    const std::string& labels = sources.emplace_back(&each.statistics, detail::labels_text(each.labels)).second;
    detail::require(seen.insert(labels).second, "two caches have the same labels: {", labels, "}");
  }
  return detail::metrics_text(sources);
}

}  // namespace kvcache
