#include "second.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

/// With every channel of key and value t equal to t, the second of two queries has a known result.
bool attends_rightly(kvcache::instruction_set instructions) {
  kvcache::cache<kvcache::kv<kvcache::f16>> cache(
      {.model = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_size = 16}, .pool_bytes = 4096});
  kvcache::cpu_context cpu(2, instructions);
  const std::vector<kvcache::token_id> prompt{1, 2};
  if (!cache.admit(prompt)) return false;

  std::vector<float> values(32);
  std::fill_n(values.begin() + 16, 16, 1.0F);
  const std::vector<float> queries(32, 0.25F);
  std::vector<float> output(32);
  const kvcache::batch_view batch = cache.prepare();
  kvcache::write(cpu, cache.view().layer(0), batch, values, values);
  kvcache::attend(cpu, cache.view().layer(0), batch, queries, output);
  return output.front() == 0 && std::abs(output.back() - 1 / (1 + std::exp(-1.0F))) < 1e-6F;
}
