#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

/// The C++17 face of a cache.
class prefix_cache {
 public:
  prefix_cache();
  ~prefix_cache();

  /// Returns how many of the prompt's tokens were cached.
  std::size_t serve(const std::vector<std::int32_t>& prompt);

 private:
  struct state;
  std::unique_ptr<state> state_;
};
