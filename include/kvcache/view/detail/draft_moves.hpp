#pragma once

// The steps of `move_drafts` that the CPU and CUDA back ends share. A draft only ever moves to an earlier place, and a
// worker takes the same channels of every draft, so it can move them in order without waiting for another.

#include <cstdint>

#include "kvcache/view/detail/store.hpp"

namespace kvcache::detail {

/// How many of the path's first drafts are where they belong already.
[[nodiscard]] KVCACHE_HOST_DEVICE inline int drafts_in_place(const draft_path& path) noexcept {
  int count = 0;
  while (count < path.count && int{path.drafts[count]} == count) ++count;
  return count;
}

/// Checks the arguments of `move_drafts`, and returns whether it has anything to move.
template <class Layer>
[[nodiscard]] bool check_path(const Layer& layer, memory_space space, const draft_path& path) {
  require_space(layer.space, space);
  require_between("path.count", path.count, 0, max_tree_drafts);
  require_between("path.first", path.first, 0, longest_sequence);
  require_between("path.table_row", path.table_row, 0, layer.table.rows() - 1);
  for (int i = 0; i < path.count; ++i)
    require_between("a draft of the path", int{path.drafts[i]}, i == 0 ? 0 : path.drafts[i - 1] + 1,
                    max_tree_drafts - 1);
  if (drafts_in_place(path) == path.count || layer.is_shared) return false;
  require(layer.index.tokens == 1, "drafts cannot move in a layer whose index.tokens (", layer.index.tokens,
          ") is above 1");
  if (layer.has_keys()) validate(layer, space);
  return layer.has_keys() || !layer.index.empty();
}

/// Where a token is, with its staged key even if its block is not the newest.
template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE token_place draft_place(const Layer& layer, const draft_path& path,
                                                          int draft) noexcept {
  token_place place = layer.find(path.table_row, path.first + draft);
  place.staged = layer.staged_block(path.table_row, path.first + draft);
  return place;
}

/// Whether the table has every block that the moves touch.
template <class Layer>
[[nodiscard]] KVCACHE_HOST_DEVICE bool holds_drafts(const Layer& layer, const draft_path& path) noexcept {
  const int last = path.drafts[path.count - 1];
  for (int draft = 0; draft <= last; draft += layer.block_size - (path.first + draft) % layer.block_size) {
    const token_place place = draft_place(layer, path, draft);
    if (!place.is_held() || (staged_storage<typename Layer::storage> && !layer.has(place.staged))) return false;
  }
  return true;
}

template <class Format>
KVCACHE_HOST_DEVICE void move_row(const plane_view<Format>& plane, int head, token_place from, token_place to,
                                  work_share share) noexcept {
  for (int pack = share.first; pack < plane.packs(); pack += share.step) {
    const auto* const source = plane.pack(from.block, head, from.offset, pack);
    auto* const target = plane.pack(to.block, head, to.offset, pack);
    for (int i = 0; i < packing<Format>::pack_size; ++i) target[i] = source[i];
  }
  if constexpr (scaled_format<Format>) {
    if (share.first != 0) return;
    plane.scales[plane.scale_strides.at(to.block, head, to.offset)] =
        plane.scales[plane.scale_strides.at(from.block, head, from.offset)];
  }
}

KVCACHE_HOST_DEVICE inline void move_entry(const index_view& index, token_place from, token_place to,
                                           work_share share) noexcept {
  const std::byte* const source = index.row(from.block, from.offset);
  std::byte* const target = index.row(to.block, to.offset);
  for (int i = share.first; i < index.width * code_bytes(index.format); i += share.step) target[i] = source[i];
  if (index.format == index_format::fp8 && share.first == 0)
    index.scale(to.block, to.offset) = index.scale(from.block, from.offset);
}

/// Moves one head's keys and values. The head after the last stands for the index plane.
template <class Layer>
KVCACHE_HOST_DEVICE void move_head(const Layer& layer, const draft_path& path, int head, work_share share) noexcept {
  for (int i = drafts_in_place(path); i < path.count; ++i) {
    const token_place from = draft_place(layer, path, path.drafts[i]);
    const token_place to = draft_place(layer, path, i);
    if (head == layer.kv_heads) {
      move_entry(layer.index, from, to, share);
      continue;
    }
    move_row(layer.value_plane(), head, from, to, share);
    if constexpr (staged_storage<typename Layer::storage>) {
      const int part_tokens = layer.staging.part_tokens;
      move_row(layer.staging.keys, head, {from.staged, from.offset % part_tokens}, {to.staged, to.offset % part_tokens},
               share);
    } else {
      move_row(layer.key_plane(), head, from, to, share);
    }
  }
}

/// Calls `visit(position)` for each position of the path that is the last of a run of `tokens` in which a draft moved.
#ifdef __NVCC__  // Lets host code pass a host-only visitor.
#pragma nv_exec_check_disable
#endif
template <class Visit>
KVCACHE_HOST_DEVICE void for_each_refilled(const draft_path& path, int tokens, const Visit& visit) noexcept {
  const std::int32_t first_moved = path.first + drafts_in_place(path);
  for (std::int32_t last = first_moved | (tokens - 1); last < path.first + path.count; last += tokens) visit(last);
}

/// Quantizes again the staged keys of each block that the path fills. All workers must have moved their drafts.
template <class Layer>
KVCACHE_HOST_DEVICE void reseal_head([[maybe_unused]] const Layer& layer, [[maybe_unused]] const draft_path& path,
                                     [[maybe_unused]] int head, [[maybe_unused]] work_share share) noexcept {
  if constexpr (staged_storage<typename Layer::storage>) {
    for_each_refilled(path, layer.block_size, [&](std::int32_t last) {
      const auto part_at = [&](int offset) {
        return layer.staged_block(path.table_row, last + 1 - layer.block_size + offset);
      };
      const block_id block = layer.find(path.table_row, last).block;
      for (int pack = share.first; pack < layer.key_plane().packs(); pack += share.step)
        seal_pack(layer, block, part_at, head, pack);
    });
  }
}

}  // namespace kvcache::detail
