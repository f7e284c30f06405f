#include "replay/in_turn.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <tuple>
#include <unordered_map>

#include "replay/named_manager.hpp"

namespace replay {
namespace {

double prompt_tokens(const trace& requests) {
  double tokens = 0;
  for (const request& next : requests) tokens += next.input_length;
  return std::max(1.0, tokens);
}

/// Belady's rule: the block that is wanted again last goes first. A prefix is wanted no later than what follows it, so
/// with the deepest first among equals, that is always a leaf.
double best_hit_rate(const trace& requests, std::size_t room) {
  const int tokens_per_id = requests.front().tokens_per_id;
  const std::size_t capacity = room / static_cast<std::size_t>(tokens_per_id);
  std::vector<std::vector<std::size_t>> next_uses(requests.size());
  std::unordered_map<std::int32_t, std::size_t> used_at;
  for (std::size_t index = requests.size(); index-- > 0;) {
    for (const std::int32_t id : requests[index].ids)
      next_uses[index].push_back(std::exchange(used_at.try_emplace(id, SIZE_MAX).first->second, index));
  }

  std::set<std::tuple<std::size_t, std::size_t, std::int32_t>> cached;  // next use, depth, id
  double hits = 0;
  for (std::size_t index = 0; index < requests.size(); ++index) {
    const std::vector<std::int32_t>& ids = requests[index].ids;
    const std::size_t kept = std::min(ids.size(), capacity);
    for (std::size_t depth = 0; depth < kept; ++depth)
      hits += static_cast<double>(cached.erase({index, depth, ids[depth]}));
    while (cached.size() + kept > capacity) cached.erase(std::prev(cached.end()));
    for (std::size_t depth = 0; depth < kept; ++depth) cached.emplace(next_uses[index][depth], depth, ids[depth]);
  }
  return hits * tokens_per_id / prompt_tokens(requests);
}

/// The most tokens that one step can read into an empty pool.
std::size_t longest_request(const named_manager& manager, std::size_t room) {
  std::size_t fitting = 0;
  for (std::size_t bit = std::bit_floor(room); bit != 0; bit /= 2)
    fitting += fitting + bit <= room && manager.fits(fitting + bit) ? bit : 0;
  return fitting;
}

/// A step ends only where a checkpoint is due, so a model without states takes one.
void answer(named_manager& manager, const request& next, std::size_t longest) {
  const std::vector<kvcache::token_id> tokens = next.tokens();
  const auto all = std::span(tokens).first(std::min(tokens.size(), longest));
  const auto prompt = all.first(std::min(all.size(), static_cast<std::size_t>(next.input_length)));
  const kvcache::admission admitted = manager.admit(prompt, {.cache_up_to = next.cacheable_tokens()}).value();
  std::size_t end = admitted.cached_tokens + admitted.reserved_tokens;
  while (true) {
    if (end == prompt.size() && manager.reserve(admitted.id, all.size() - end)) end = all.size();
    manager.prepare();
    manager.commit(admitted.id, all.first(end).subspan(manager.length(admitted.id)));
    if (end >= prompt.size()) break;
    const std::size_t chunk = manager.next_chunk(admitted.id, prompt.size() - end);
    if (!manager.reserve(admitted.id, chunk)) break;
    end += chunk;
  }
  manager.release(admitted.id);
}

}  // namespace

double hit_rate(const trace& requests, const pool_choice& pool) {
  const std::size_t room = pool.blocks * static_cast<std::size_t>(pool.block_size);
  if (pool.eviction == "optimum") return best_hit_rate(requests, room);
  named_manager manager = make_manager(pool, 1);
  const std::size_t longest = longest_request(manager, room);
  for (const request& next : requests) answer(manager, next, longest);
  return static_cast<double>(manager.statistics().cached_tokens) / prompt_tokens(requests);
}

std::size_t blocks_for_lru(const trace& requests, pool_choice pool, double wanted) {
  const auto all_blocks =
      static_cast<std::size_t>(prompt_tokens(requests)) / static_cast<std::size_t>(pool.block_size) + pool.blocks;
  pool.eviction = "lru";
  std::size_t too_few = 0;
  for (; pool.blocks < all_blocks && hit_rate(requests, pool) < wanted; pool.blocks *= 2) too_few = pool.blocks;
  std::size_t enough = pool.blocks;
  while (enough - too_few > 1 + enough / 100) {
    pool.blocks = (too_few + enough) / 2;
    (hit_rate(requests, pool) < wanted ? too_few : enough) = pool.blocks;
  }
  return enough;
}

}  // namespace replay
