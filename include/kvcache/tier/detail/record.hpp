#pragma once

// Every stored block, checkpoint or sequence is a *record*: a header, a payload, and the XXH3 checksum of both.
// docs/tiers.md describes the format.

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "kvcache/core/error.hpp"
#include "kvcache/tier/block_store.hpp"

namespace kvcache::detail {

/// The newest. A record has the oldest version that can hold it, so that older releases can share a store.
inline constexpr std::uint32_t format_version = 2;
/// A time to live is capped at 100 years, so that adding it to a clock cannot overflow.
inline constexpr std::int64_t longest_stored_ms = std::int64_t{100} * 365 * 24 * 3600 * 1000;

// NOLINTNEXTLINE(performance-enum-size): it is stored
enum class record_kind : std::uint32_t { block = 1, sequence = 2, checkpoint = 3 };

[[nodiscard]] constexpr const char* noun_for(record_kind kind) noexcept {
  if (kind == record_kind::sequence) return "saved sequence";
  return kind == record_kind::block ? "block" : "checkpoint";
}

struct record_header {
  std::array<char, 8> magic{'k', 'v', 'c', 'a', 'c', 'h', 'e', '\n'};
  std::uint32_t version = 1;
  record_kind kind = record_kind::block;
  std::uint64_t payload_bytes = 0;
  std::int64_t time_to_live_ms = 0;
  block_digest digest{};
};
static_assert(sizeof(record_header) == 64);

inline constexpr std::size_t envelope_bytes = sizeof(record_header) + sizeof(std::uint64_t);

/// Thrown for a record of a later format version. If its checksum is right, the record is valid for a newer release, so
/// it is refused but not deleted.
class newer_format : public store_error {
 public:
  using store_error::store_error;
};

/// Builds a record. `fill` is called with the zeroed payload, and writes its contents.
[[nodiscard]] std::vector<std::byte> make_record(const record_header& header, const auto& fill) {
  std::vector<std::byte> bytes(envelope_bytes + header.payload_bytes);
  const std::size_t covered = bytes.size() - sizeof(std::uint64_t);
  std::memcpy(bytes.data(), &header, sizeof header);
  fill(std::span(bytes).subspan(sizeof header, header.payload_bytes));
  const std::uint64_t checksum = XXH3_64bits(bytes.data(), covered);
  std::memcpy(&bytes[covered], &checksum, sizeof checksum);
  return bytes;
}

/// Parses and validates the header at `start`, the first bytes of a record whose total length is `size`.
[[nodiscard]] inline record_header read_header(std::span<const std::byte> start, std::uint64_t size, record_kind kind) {
  record_header header;
  require<store_error>(start.size() >= sizeof header && size >= envelope_bytes, "the record is cut short, at ", size,
                       " bytes");
  std::memcpy(static_cast<void*>(&header), start.data(), sizeof header);
  require<store_error>(header.magic == record_header().magic && header.version != 0, "this is not a kvcache record");
  require<newer_format>(header.version <= format_version, "the record has format version ", header.version,
                        ", but this kvcache reads versions up to ", format_version);
  require<store_error>(header.kind == kind, "the record is not a ", noun_for(kind));
  require<store_error>(header.payload_bytes == size - envelope_bytes, "the record has ", size - envelope_bytes,
                       " bytes of data, but its header says ", header.payload_bytes);
  return header;
}

/// Verifies the checksum that ends a record in every format version. `bytes` must be at least as long as a header.
[[nodiscard]] inline bool has_its_checksum(std::span<const std::byte> bytes) noexcept {
  std::uint64_t checksum = 0;
  std::memcpy(&checksum, bytes.last(sizeof checksum).data(), sizeof checksum);
  return checksum == XXH3_64bits(bytes.data(), bytes.size() - sizeof checksum);
}

struct record_view {
  std::span<const std::byte> payload;
  std::int64_t time_to_live_ms;
  std::uint32_t version;
};

[[nodiscard]] inline record_view read_record(std::span<const std::byte> bytes, record_kind kind,
                                             const block_digest& digest, bool is_trusted = false) {
  const record_header header = read_header(bytes, bytes.size(), kind);
  require<store_error>(is_trusted || has_its_checksum(bytes), "the record is damaged: its checksum is wrong");
  require<store_error>(
      header.digest == digest,
      kind != record_kind::sequence
          ? "the record is that of another block"
          : "the sequence was saved under another model identity, shape, storage format, block size, salt or adapter");
  return {bytes.subspan(sizeof header, header.payload_bytes),
          std::clamp<std::int64_t>(header.time_to_live_ms, 0, longest_stored_ms), header.version};
}

}  // namespace kvcache::detail
