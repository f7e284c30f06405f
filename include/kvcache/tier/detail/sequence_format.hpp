#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/manager/detail/block_transfers.hpp"
#include "kvcache/tier/detail/pool_io.hpp"
#include "kvcache/tier/detail/record.hpp"

namespace kvcache::detail {

/// Writes and reads the payload of a saved sequence.
class sequence_format {
 public:
  sequence_format(const pool_io& io, scope_ref scope)
      : io_(io), kinds_(io.kinds()), digest_(scope_digest(io.digest(), scope)) {}

  [[nodiscard]] std::vector<std::byte> write(const sequence_snapshot& snapshot) const {
    const std::uint32_t version = version_for(snapshot);
    std::size_t bytes = sizeof(summary) + state_bytes(snapshot);
    if (version >= 2) bytes += sizeof(preamble) + snapshot.spans.size() * sizeof(position_range);
    for (std::size_t index = 0; index < kinds_.size(); ++index)
      bytes += sizeof(kind_summary) +
               snapshot.kinds[index].entries.size() * (sizeof(saved_entry) + entry_bytes(kinds_[index]));
    const fence after = io_.mark();
    const record_header header{
        .version = version, .kind = record_kind::sequence, .payload_bytes = bytes, .digest = digest_};
    return make_record(header, [&](std::span<std::byte> rest) {
      const auto put = [&](const auto& value) { std::memcpy(take(rest, sizeof value).data(), &value, sizeof value); };
      const sequence_retention& kept = snapshot.retention;
      if (version >= 2) {
        put(preamble_of(snapshot));
        for (const position_range& span : snapshot.spans) put(span);
      }
      put(summary{snapshot.length, kept.mask.sinks, kept.mask.window, kept.blocks, kept.recent, kept.has_holes ? 1 : 0,
                  static_cast<std::int32_t>(kinds_.size())});
      for (std::size_t index = 0; index < kinds_.size(); ++index) {
        const auto& part = snapshot.kinds[index];
        put(kind_summary{kinds_[index].layers, part.last_query, static_cast<std::uint32_t>(part.entries.size())});
        for (const saved_entry& entry : part.entries) put(entry);
      }
      for_each_entry(snapshot, [&](const layer_kind& kind, std::span<const block_id> blocks, position_range tokens) {
        const std::span<std::byte> stored = take(rest, entry_bytes(kind));
        kind.layers == 0 ? io_.pack_staged(after, blocks, tokens.end - tokens.begin, stored)
                         : io_.pack(after, kind.first_group, blocks, tokens, stored);
      });
      if (!rest.empty()) io_.pack_state(after, snapshot.state, rest);
    });
  }

  /// Checks all that does not depend on the cache's policy, and returns the bytes of the blocks and states. Every
  /// count is checked against the bytes that are there before anything is allocated for it.
  [[nodiscard]] std::span<const std::byte> read(std::span<const std::byte> record, sequence_snapshot& snapshot) const {
    const record_view opened = read_record(record, record_kind::sequence, digest_);
    require<store_error>(opened.version >= io_.version(), "the saved sequence has format version ", opened.version,
                         ", which cannot hold this model's index planes or states");
    std::span<const std::byte> rest = opened.payload;
    snapshot = {};
    if (opened.version >= 2) read_preamble(rest, snapshot);
    const auto head = get<summary>(rest);
    require<store_error>(0 <= head.length && head.length <= longest_sequence,
                         "the saved sequence has an impossible length, ", head.length);
    snapshot.length = head.length;
    sequence_retention& kept = snapshot.retention;
    kept.mask = {head.sinks, head.window};
    kept.blocks = head.blocks;
    kept.recent = head.recent;
    kept.has_holes = head.has_holes != 0;
    constexpr const char* regrouped =
        "the sequence was saved under another eviction policy, which groups layers differently";
    require<store_error>(head.kinds == std::ssize(kinds_), regrouped);
    std::size_t data_bytes = state_bytes(snapshot);
    for (const layer_kind& kind : kinds_) {
      const auto part = get<kind_summary>(rest);
      require<store_error>(part.layers == kind.layers, regrouped);
      require<store_error>(part.entries <= rest.size() / entry_bytes(kind) && part.last_query >= 0,
                           "the saved sequence lists more blocks than it has");
      data_bytes += part.entries * entry_bytes(kind);
      auto& entries = snapshot.kinds.emplace_back(sequence_snapshot::kind_snapshot{part.last_query}).entries;
      for (std::int32_t min_position = 0; entries.size() < part.entries; min_position = entries.back().position + 1) {
        const std::int32_t position = entries.emplace_back(get<saved_entry>(rest)).position;
        require<store_error>(min_position <= position && position < head.length && position % io_.block_size() == 0,
                             "the saved sequence has a block at an impossible position, ", position);
      }
    }
    require<store_error>(data_bytes == rest.size(), "the saved sequence lists ", data_bytes,
                         " bytes of blocks and states, but has ", rest.size());
    return rest;
  }

  void unpack(const sequence_snapshot& snapshot, std::span<const std::byte> data) const {
    const fence after = io_.mark();
    for_each_entry(snapshot, [&](const layer_kind& kind, std::span<const block_id> blocks, position_range tokens) {
      const std::span<const std::byte> stored = take(data, entry_bytes(kind));
      kind.layers == 0 ? io_.unpack_staged(after, stored, blocks)
                       : io_.unpack(after, kind.first_group, stored, blocks, tokens.end - tokens.begin);
    });
    if (!data.empty()) io_.unpack_state(after, data, snapshot.state);
  }

 private:
  /// Version 2 begins with this, and the spans.
  struct preamble {
    std::int32_t selective_from;
    float share;
    std::int32_t min_tokens;
    std::int32_t is_encoder;
    std::uint32_t spans;
  };
  struct summary {
    std::int32_t length, sinks, window, blocks, recent, has_holes, kinds;
  };
  struct kind_summary {
    std::int32_t layers;  // 0 for staged keys
    std::int32_t last_query;
    std::uint32_t entries;
  };

  template <class Byte>
  static std::span<Byte> take(std::span<Byte>& rest, std::size_t bytes) {
    require<store_error>(bytes <= rest.size(), "the saved sequence ends too soon");
    return std::exchange(rest, rest.subspan(bytes)).first(bytes);
  }

  template <class T>
  [[nodiscard]] static T get(std::span<const std::byte>& rest) {
    T value{};
    std::memcpy(static_cast<void*>(&value), take(rest, sizeof value).data(), sizeof value);
    return value;
  }

  [[nodiscard]] std::uint32_t version_for(const sequence_snapshot& snapshot) const noexcept {
    return snapshot.reads_selectively() || snapshot.is_encoder || !snapshot.spans.empty() ? 2 : io_.version();
  }

  [[nodiscard]] static preamble preamble_of(const sequence_snapshot& snapshot) noexcept {
    const selective_reading reading = snapshot.reads_selectively() ? snapshot.reading : selective_reading{1, 0};
    return {snapshot.retention.selective_from, reading.share, reading.min_tokens, snapshot.is_encoder ? 1 : 0,
            static_cast<std::uint32_t>(snapshot.spans.size())};
  }

  static void read_preamble(std::span<const std::byte>& rest, sequence_snapshot& snapshot) {
    const auto head = get<preamble>(rest);
    require<store_error>(head.selective_from >= 0, "the saved sequence reads selectively from an impossible position, ",
                         head.selective_from);
    snapshot.retention.selective_from = head.selective_from;
    snapshot.reading = {head.share, head.min_tokens};
    snapshot.is_encoder = head.is_encoder != 0;
    for (std::int32_t done = 0; snapshot.spans.size() < head.spans; done = snapshot.spans.back().end) {
      const auto [begin, end] = snapshot.spans.emplace_back(get<position_range>(rest));
      require<store_error>(done <= begin && begin < end && end <= longest_sequence,
                           "the saved sequence has an impossible media range, from ", begin, " up to ", end);
    }
  }

  /// The states of a sequence without tokens are zeros, and are left out.
  [[nodiscard]] std::size_t state_bytes(const sequence_snapshot& snapshot) const noexcept {
    return snapshot.length > 0 ? io_.state_bytes() : 0;
  }

  [[nodiscard]] std::size_t entry_bytes(const layer_kind& kind) const noexcept {
    return kind.layers == 0 ? io_.staged_bytes() : io_.stored_bytes(kind.first_group, kind.groups);
  }

  void for_each_entry(const sequence_snapshot& snapshot, const auto& visit) const {
    for (const layer_kind& kind : kinds_) {
      const auto& part = snapshot.kinds[static_cast<std::size_t>(kind.index)];
      const auto groups = static_cast<std::size_t>(kind.groups);
      for (std::size_t index = 0; index < part.entries.size(); ++index) {
        const std::int32_t position = part.entries[index].position;
        visit(kind, std::span(part.blocks).subspan(index * groups, groups),
              position_range{position, lesser(position + io_.block_size(), snapshot.length)});
      }
    }
  }

  const pool_io& io_;
  std::span<const layer_kind> kinds_;
  block_digest digest_;
};

}  // namespace kvcache::detail
