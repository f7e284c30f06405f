#pragma once

#include <cstdint>

namespace bench {

/// `Shape` in contenders.py.
struct shape {
  int query_heads;
  int kv_heads;
  int head_size;
  int context;
  int new_tokens;

  [[nodiscard]] std::int64_t stored_values() const { return std::int64_t{context} * kv_heads * head_size; }
  [[nodiscard]] std::int64_t query_values() const { return std::int64_t{new_tokens} * query_heads * head_size; }
};

}  // namespace bench
