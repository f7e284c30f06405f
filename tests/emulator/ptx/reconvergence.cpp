#include "emulator/ptx/reconvergence.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

namespace emulator {
namespace {

using indices = std::vector<std::size_t>;

indices successors(const std::vector<instruction>& code, std::size_t at) {
  indices next;
  const bool always_leaves = !code[at].guard && (code[at].kind == flow::branch || code[at].kind == flow::exit);
  if (code[at].kind == flow::branch) next.push_back(code[at].target);
  if (!always_leaves) next.push_back(at + 1);
  return next;
}

/// The instructions that can be reached. Only a branch that closes a loop goes backwards in this order.
indices reverse_postorder(const std::vector<instruction>& code) {
  indices order;
  std::vector<bool> is_seen(code.size());
  std::vector<std::pair<std::size_t, indices>> path{{0, successors(code, 0)}};
  is_seen[0] = true;
  while (!path.empty()) {
    indices& left = path.back().second;
    if (left.empty()) {
      order.push_back(path.back().first);
      path.pop_back();
      continue;
    }
    const std::size_t next = left.back();
    left.pop_back();
    if (!is_seen[next]) path.emplace_back(next, successors(code, next));
    is_seen[next] = true;
  }
  std::reverse(order.begin(), order.end());
  return order;
}

/// For each node of a graph in reverse postorder: the heads of the loops around it, outermost first, and then itself.
std::vector<indices> loop_paths(const std::vector<indices>& predecessors) {
  std::vector<indices> paths(predecessors.size());
  for (std::size_t head = 0; head < paths.size(); ++head) {
    // A loop is whatever leads back to its head from later in the order.
    for (indices open = predecessors[head]; !open.empty();) {
      const std::size_t node = open.back();
      open.pop_back();
      if (node <= head || (!paths[node].empty() && paths[node].back() == head)) continue;
      paths[node].push_back(head);
      open.insert(open.end(), predecessors[node].begin(), predecessors[node].end());
    }
    paths[head].push_back(head);
  }
  return paths;
}

}  // namespace

void rank_for_reconvergence(std::vector<instruction>& code) {
  const indices order = reverse_postorder(code);
  indices node_of(code.size());
  for (std::size_t node = 0; node < order.size(); ++node) node_of[order[node]] = node;
  std::vector<indices> predecessors(order.size());
  for (const std::size_t at : order) {
    for (const std::size_t next : successors(code, at)) predecessors[node_of[next]].push_back(node_of[at]);
  }

  std::vector<indices> paths = loop_paths(predecessors);
  std::sort(paths.begin(), paths.end());
  for (std::uint32_t rank = 0; rank < paths.size(); ++rank) code[order[paths[rank].back()]].rank = rank;
}

}  // namespace emulator
