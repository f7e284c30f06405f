#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cpu/detail/kernel/schedule.hpp"
#include "kvcache/view/batch_view.hpp"

namespace kvcache::detail::cpu {

/// Adds the shares of one token's query group, times `weight`, to the masses of its table entries.
template <class Table>
void add_shares(const Table& table, const attention_shape& shape, const work_item& item, const float* shares,
                float weight, layer_mass masses) noexcept {
  const int bin_size = shape.bin_size();
  const int block_bins = shape.block_size / bin_size;
  for (std::size_t part = 0; part < item.keys.size(); ++part) {
    const position_range keys = item.keys[part];
    if (keys.empty()) continue;
    const int shift = shape.bin_shift(item.keys, static_cast<key_part>(part));
    const int end = ceil_div(keys.end, bin_size);
    int bin = keys.begin / bin_size;
    int block_end = bin - bin % block_bins + block_bins;
    int entry = entry_of(table, item.row, keys.begin, shape.block_size);
    if (block_bins == 1) {
      for (const int last = lesser(end, bin + static_cast<int>(masses.size) - entry); bin < last; ++bin)
        masses[entry++] += weight * shares[shift + bin];
    }
    for (; bin < end && entry < masses.size; ++bin) {
      masses[entry] += weight * shares[shift + bin];
      if (bin + 1 != block_end) continue;
      block_end += block_bins;
      ++entry;
    }
  }
}

/// Adds the shares that the kernel left in the bins to `block_mass`. A row's work items are adjacent, and one thread
/// takes them in order, so the sums do not depend on the number of threads.
template <class Table>
void collect_mass(const Table& table, const schedule& work, layer_mass block_mass, int worker, int workers) noexcept {
  const attention_shape& shape = work.shape();
  const float weight = 1 / static_cast<float>(shape.kv_heads * shape.group_size);
  int row = -1;
  std::int32_t first_token = -1;
  for (const work_item& item : work.items()) {
    if (std::exchange(first_token, item.row.first_token) != item.row.first_token) ++row;
    if (row % workers != worker) continue;
    const mass_span span = item.row.mass;
    for (int index = 0; index < item.heads; ++index) {
      for (int observed = 0; observed < item.observed; ++observed) {
        const std::int64_t query = item.first_query + item.queries - item.observed + observed;
        if ((query + 1) % shape.group_size != 0 && observed + 1 < item.observed) continue;
        const std::int64_t token = query / shape.group_size;
        add_shares(table, shape, item, work.bins(item, index, observed), weight,
                   {&block_mass[span.first + (token - item.row.tokens + span.tokens) * span.entries], span.entries,
                    block_mass.stride});
      }
    }
  }
}

}  // namespace kvcache::detail::cpu
