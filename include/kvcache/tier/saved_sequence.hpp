#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kvcache/cache.hpp"
#include "kvcache/tier/detail/private_file.hpp"
#include "kvcache/tier/detail/sequence_format.hpp"

namespace kvcache {

/// Whose sequence it is. It is restored only under the same.
struct sequence_owner {
  model_identity identity{};
  std::string_view salt{};
  std::string_view adapter{};
};

/// Copies all that a sequence holds, even if it is lossy, and leaves it as it is. Its tokens must all be committed. The
/// copy has neither their ids, nor the keys of an attached encoder.
template <class Cache>
[[nodiscard]] std::vector<std::byte> save_sequence(Cache& cache, sequence_id id, const sequence_owner& owner) {
  const detail::pool_io io(cache.pool().describe(), cache.groups(), owner.identity);
  return detail::sequence_format(io, {owner.salt, owner.adapter}).write(cache.transfers()->snapshot(id));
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
  const detail::sequence_format format(io, {owner.salt, owner.adapter});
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
