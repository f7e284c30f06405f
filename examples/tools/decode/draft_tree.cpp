#include "decode/draft_tree.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace decode {
namespace {

using token_span = std::span<const kvcache::token_id>;

constexpr std::size_t longest_match = 32;
constexpr std::size_t max_occurrences = 64;
/// On a CPU, a further token costs about this share of a step.
constexpr double least_chance = 0.15;

/// An earlier place at which the text was as it is now.
struct occurrence {
  std::size_t matched;  ///< For so many tokens.
  std::size_t next;

  [[nodiscard]] double weight() const { return static_cast<double>(matched * matched); }
};

struct candidate {
  double chance = 1;  ///< That its whole path is accepted.
  std::int32_t parent = -1;
  kvcache::token_id token = 0;
  std::size_t depth = 0;
  std::vector<occurrence> sources;  ///< The longest match first.
};

std::vector<occurrence> occurrences_of_end(token_span text) {
  std::vector<occurrence> found;
  for (std::size_t next = 1; next < text.size(); ++next) {
    std::size_t matched = 0;
    while (matched < std::min(next, longest_match) && text[next - 1 - matched] == text[text.size() - 1 - matched])
      ++matched;
    if (matched > 0) found.push_back({matched, next});
  }
  const auto kept = found.begin() + static_cast<std::ptrdiff_t>(std::min(found.size(), max_occurrences));
  std::partial_sort(found.begin(), kept, found.end(), [](const occurrence& a, const occurrence& b) {
    return std::tie(a.matched, a.next) > std::tie(b.matched, b.next);
  });
  found.erase(kept, found.end());
  return found;
}

/// Occurrences vote for what followed them. A match of n tokens is taken to go on with a chance of n ÷ (n + 2).
void add_children(token_span text, const candidate& parent, std::int32_t index, std::vector<candidate>& open) {
  std::map<kvcache::token_id, candidate> children;
  double votes = 0;
  for (const occurrence& source : parent.sources) {
    if (source.next == text.size()) continue;
    const kvcache::token_id token = text[source.next];
    candidate& child = children.try_emplace(token, candidate{0, index, token, parent.depth + 1, {}}).first->second;
    child.sources.push_back({source.matched + 1, source.next + 1});
    child.chance += source.weight();
    votes += source.weight();
  }
  for (auto& [token, child] : children) {
    const auto matched = static_cast<double>(child.sources.front().matched - 1);
    child.chance *= parent.chance / votes * matched / (matched + 2);
    if (child.chance >= least_chance) open.push_back(std::move(child));
  }
}

}  // namespace

std::int32_t draft_tree::child(std::int32_t parent, kvcache::token_id token) const {
  for (std::size_t index = 0; index < tokens.size(); ++index) {
    if (parents[index] == parent && tokens[index] == token) return static_cast<std::int32_t>(index);
  }
  return -1;
}

draft_tree look_up_drafts(token_span text, std::size_t most, std::size_t depth) {
  draft_tree tree;
  if (most == 0 || depth == 0) return tree;
  std::vector<candidate> open;
  add_children(text, {.sources = occurrences_of_end(text)}, -1, open);
  while (!open.empty() && tree.tokens.size() < most) {
    const auto best = std::max_element(open.begin(), open.end(),
                                       [](const candidate& a, const candidate& b) { return a.chance < b.chance; });
    const candidate taken = std::move(*best);
    open.erase(best);
    if (taken.depth < depth) add_children(text, taken, static_cast<std::int32_t>(tree.tokens.size()), open);
    tree.tokens.push_back(taken.token);
    tree.parents.push_back(taken.parent);
  }
  return tree;
}

}  // namespace decode
