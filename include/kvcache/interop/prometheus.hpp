#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "kvcache/manager/requests.hpp"

namespace kvcache {
namespace detail {

/// A name that ends in `_total` is a counter.
inline void add_metric(std::string& text, std::string_view name, std::string_view help, std::string_view labels,
                       std::uint64_t value) {
  const std::string full = "kvcache_" + std::string(name);
  text += "# HELP " + full + " " + std::string(help) + "\n";
  text += "# TYPE " + full + (name.ends_with("_total") ? " counter\n" : " gauge\n");
  text += full + (labels.empty() ? "" : "{" + std::string(labels) + "}") + " " + std::to_string(value) + "\n";
}

}  // namespace detail

/// In Prometheus's text format. `labels`, such as `model="a"`, go on every sample as they are.
[[nodiscard]] inline std::string prometheus_text(const cache_statistics& now, std::string_view labels = {}) {
  std::string text;
  const auto add = [&](std::string_view name, std::uint64_t value, std::string_view help) {
    detail::add_metric(text, name, help, labels, value);
  };
  add("blocks", now.blocks, "Blocks in the pool.");
  add("used_blocks", now.used_blocks, "Blocks that live sequences or transfers hold.");
  add("idle_blocks", now.idle_blocks, "Blocks that are cached for reuse.");
  add("free_blocks", now.free_blocks, "Blocks that hold nothing.");
  add("sequences", now.sequences, "Live sequences.");
  add("requests_total", now.requests, "Admitted requests.");
  add("prompt_tokens_total", now.prompt_tokens, "Prompt tokens of admitted requests.");
  add("cached_tokens_total", now.cached_tokens, "Prompt tokens that were read from the cache.");
  add("written_tokens_total", now.written_tokens, "Prompt tokens that were written to the cache.");
  add("reclaimed_blocks_total", now.reclaimed_blocks, "Idle blocks that made room for others.");
  add("expired_blocks_total", now.expired_blocks, "Idle blocks that outlived their time to live.");
  add("copied_blocks_total", now.copied_blocks, "Shared blocks that were copied before a write.");
  add("dropped_blocks_total", now.dropped_blocks, "Blocks that budgets dropped.");
  add("lost_events_total", now.lost_events, "Events that found the queue full.");
  return text;
}

}  // namespace kvcache
