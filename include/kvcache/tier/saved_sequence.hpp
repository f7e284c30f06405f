#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "kvcache/cache.hpp"
#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/tier/detail/pool_io.hpp"
#include "kvcache/tier/detail/private_file.hpp"
#include "kvcache/tier/detail/record.hpp"

namespace kvcache {

/// Whose sequence it is. It is restored only under the same.
struct sequence_owner {
  model_identity identity{};
  std::string_view salt{};
  std::string_view adapter{};
};

namespace detail {

/// Writes and reads the payload of a saved sequence.
class sequence_format {
 public:
  sequence_format(const pool_io& io, const sequence_owner& owner)
      : io_(io), kinds_(io.kinds()), digest_(scope_digest(io.digest(), {owner.salt, owner.adapter})) {}

  [[nodiscard]] std::vector<std::byte> write(const sequence_snapshot& snapshot) const {
    std::size_t bytes = sizeof(summary);
    for (std::size_t index = 0; index < kinds_.size(); ++index)
      bytes += sizeof(kind_summary) +
               snapshot.kinds[index].entries.size() * (sizeof(saved_entry) + entry_bytes(kinds_[index]));
    const fence after = io_.mark();
    return make_record(
        {.kind = record_kind::sequence, .payload_bytes = bytes, .digest = digest_}, [&](std::span<std::byte> rest) {
          const auto put = [&](const auto& value) {
            std::memcpy(take(rest, sizeof value).data(), &value, sizeof value);
          };
          const sequence_retention& kept = snapshot.retention;
          put(summary{snapshot.length, kept.mask.sinks, kept.mask.window, kept.blocks, kept.recent,
                      kept.has_holes ? 1 : 0, static_cast<std::int32_t>(kinds_.size())});
          for (std::size_t index = 0; index < kinds_.size(); ++index) {
            const auto& part = snapshot.kinds[index];
            put(kind_summary{kinds_[index].layers, part.last_query, static_cast<std::uint32_t>(part.entries.size())});
            for (const saved_entry& entry : part.entries) put(entry);
          }
          for_each_entry(snapshot, [&](const layer_kind& kind, std::span<const block_id> blocks, int tokens) {
            const std::span<std::byte> stored = take(rest, entry_bytes(kind));
            kind.layers == 0 ? io_.pack_staged(after, blocks, tokens, stored)
                             : io_.pack(after, kind.first_group, blocks, tokens, stored);
          });
        });
  }

  /// Checks all that does not depend on the cache's policy, and returns the blocks' bytes. Every count is checked
  /// against the bytes that are there before anything is allocated for it.
  [[nodiscard]] std::span<const std::byte> read(std::span<const std::byte> record, sequence_snapshot& snapshot) const {
    std::span<const std::byte> rest = read_record(record, record_kind::sequence, digest_).payload;
    const auto get = [&]<class T>(T value) {
      std::memcpy(static_cast<void*>(&value), take(rest, sizeof value).data(), sizeof value);
      return value;
    };
    const summary head = get(summary{});
    require<store_error>(0 <= head.length && head.length <= longest_sequence,
                         "the saved sequence has an impossible length, ", head.length);
    snapshot = {head.length, {{head.sinks, head.window}, head.blocks, head.recent, head.has_holes != 0}};
    constexpr const char* regrouped =
        "the sequence was saved under another eviction policy, which groups layers differently";
    require<store_error>(head.kinds == std::ssize(kinds_), regrouped);
    std::size_t data_bytes = 0;
    for (const layer_kind& kind : kinds_) {
      const kind_summary part = get(kind_summary{});
      require<store_error>(part.layers == kind.layers, regrouped);
      require<store_error>(part.entries <= rest.size() / entry_bytes(kind) && part.last_query >= 0,
                           "the saved sequence lists more blocks than it has");
      data_bytes += part.entries * entry_bytes(kind);
      auto& entries = snapshot.kinds.emplace_back(sequence_snapshot::kind_snapshot{part.last_query}).entries;
      for (std::int32_t min_position = 0; entries.size() < part.entries; min_position = entries.back().position + 1) {
        const std::int32_t position = entries.emplace_back(get(saved_entry{})).position;
        require<store_error>(min_position <= position && position < head.length && position % io_.block_size() == 0,
                             "the saved sequence has a block at an impossible position, ", position);
      }
    }
    require<store_error>(data_bytes == rest.size(), "the saved sequence lists ", data_bytes,
                         " bytes of blocks, but has ", rest.size());
    return rest;
  }

  void unpack(const sequence_snapshot& snapshot, std::span<const std::byte> data) const {
    const fence after = io_.mark();
    for_each_entry(snapshot, [&](const layer_kind& kind, std::span<const block_id> blocks, int /*tokens*/) {
      const std::span<const std::byte> stored = take(data, entry_bytes(kind));
      kind.layers == 0 ? io_.unpack_staged(after, stored, blocks) : io_.unpack(after, kind.first_group, stored, blocks);
    });
  }

 private:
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

  [[nodiscard]] std::size_t entry_bytes(const layer_kind& kind) const noexcept {
    return kind.layers == 0 ? io_.staged_bytes() : io_.stored_bytes(kind.first_group, kind.groups);
  }

  void for_each_entry(const sequence_snapshot& snapshot, const auto& visit) const {
    for (const layer_kind& kind : kinds_) {
      const auto& part = snapshot.kinds[static_cast<std::size_t>(kind.index)];
      const auto groups = static_cast<std::size_t>(kind.groups);
      for (std::size_t index = 0; index < part.entries.size(); ++index)
        visit(kind, std::span(part.blocks).subspan(index * groups, groups),
              lesser(io_.block_size(), snapshot.length - part.entries[index].position));
    }
  }

  const pool_io& io_;
  std::span<const layer_kind> kinds_;
  block_digest digest_;
};

}  // namespace detail

/// Copies all that a sequence holds, even if it is lossy, and leaves it as it is. Its tokens must all be committed. The
/// copy does not have their ids.
template <class Cache>
[[nodiscard]] std::vector<std::byte> save_sequence(Cache& cache, sequence_id id, const sequence_owner& owner) {
  const detail::pool_io io(cache.pool().describe(), cache.groups(), owner.identity);
  return detail::sequence_format(io, owner).write(cache.transfers()->snapshot(id));
}

/// The same, to a file that only its owner can read. An older one stays until the new one is whole and on the device.
/// When this returns, the new one survives a power cut.
template <class Cache>
void save_sequence(Cache& cache, sequence_id id, const sequence_owner& owner, const std::filesystem::path& path) {
  detail::new_file file(path, save_sequence(cache, id, owner));
  if (const std::error_code error = file.finish(true)) detail::fail_to("write", path, error);
}

/// Starts a sequence that goes on exactly as the saved one would. It adds nothing to the prefix cache. Empty if there
/// is no room; throws `store_error` if the bytes are damaged or do not suit this cache. Either way nothing has changed.
template <class Cache>
[[nodiscard]] std::optional<sequence_id> restore_sequence(Cache& cache, std::span<const std::byte> saved,
                                                          const sequence_owner& owner) {
  const detail::pool_io io(cache.pool().describe(), cache.groups(), owner.identity);
  const detail::sequence_format format(io, owner);
  detail::sequence_snapshot snapshot;
  const std::span<const std::byte> data = format.read(saved, snapshot);
  const auto manager = cache.transfers();
  if (const char* reason = manager->mismatch(snapshot)) detail::fail<store_error>(reason);
  const std::optional<sequence_id> id = manager->restore(snapshot);
  try {
    if (id) format.unpack(snapshot, data);
  } catch (...) {
    if (id) cache.release(*id);
    throw;
  }
  return id;
}

template <class Cache>
[[nodiscard]] std::optional<sequence_id> restore_sequence(Cache& cache, const std::filesystem::path& path,
                                                          const sequence_owner& owner) {
  const detail::open_file file = detail::open_file::to_read(path);
  if (!file) detail::fail_to("open", path, std::make_error_code(std::errc::no_such_file_or_directory));
  try {
    const auto size = static_cast<std::size_t>(file.status("it").bytes);
    std::vector<std::byte> bytes(sizeof(detail::record_header));
    static_cast<void>(detail::read_header(file.read(bytes, "it"), size, detail::record_kind::sequence));
    // The stored layout pads each head to 16 bytes, so a stored block is at most 16 times a pool's.
    detail::require<store_error>(size / 16 <= cache.statistics().blocks * (cache.block_bytes() + 64),
                                 "it is larger than the whole pool");
    bytes.resize(size);
    return restore_sequence(cache, std::span<const std::byte>(file.read(bytes, "it")), owner);
  } catch (const store_error& error) {
    detail::fail<store_error>(detail::utf8_of(path), ": ", error.what());
  }
}

}  // namespace kvcache
