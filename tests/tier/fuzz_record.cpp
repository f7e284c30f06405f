// A libFuzzer target for all that reads stored bytes. A fuzzer cannot guess a checksum, so each input is also tried
// in a sound envelope.

#include <cstdlib>

#include "tier/rig.hpp"

namespace {

using namespace kvcache;

const sequence_owner owner{.identity = test::identity, .salt = "a"};

/// Whatever is accepted must be a sequence that can go on, and whatever is refused must change nothing.
void restore_into(auto& cache, std::span<const std::byte> bytes) {
  try {
    if (const auto id = restore_sequence(cache, bytes, owner)) {
      const std::array<token_id, 20> tokens{};
      for (int step = 0; step < 20 && cache.length(*id) < detail::longest_sequence; ++step) {
        const std::size_t chunk = cache.next_chunk(*id, 1);  // more in a bidirectional span
        if (chunk > tokens.size() || !cache.reserve(*id, chunk)) break;
        cache.prepare();
        cache.commit(*id, std::span(tokens).first(chunk));
      }
      cache.release(*id);
    }
  } catch (const store_error&) {  // NOLINT(bugprone-empty-catch): a refusal is right
  }
  if (cache.statistics().free_blocks != cache.statistics().blocks) std::abort();
}

[[nodiscard]] block_digest key_for(auto& cache) {
  const detail::pool_io io(cache.pool().describe(), cache.groups(), owner.identity);
  return detail::scope_digest(io.digest(), {owner.salt, owner.adapter});
}

/// Into the cache of one of the fixtures' sequences, which the record's key chooses.
void restore(std::span<const std::byte> bytes) {
  static cache<kv<int8, int4>, budget<>> plain(test::small_config({24, 24, 0}), budget<>({.tokens = 48, .recent = 4}));
  static cache<kv<f16>> hybrid(test::hybrid_config());
  static cache<kv<f16>> selective(test::selective_config());
  static const block_digest hybrid_key = key_for(hybrid);
  static const block_digest selective_key = key_for(selective);
  detail::record_header header;
  if (bytes.size() >= sizeof header) std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof header);
  if (header.digest == hybrid_key) return restore_into(hybrid, bytes);
  if (header.digest == selective_key) return restore_into(selective, bytes);
  restore_into(plain, bytes);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  restore(bytes);
  if (size < detail::envelope_bytes) return 0;

  detail::record_header header;
  std::memcpy(static_cast<void*>(&header), data, sizeof header);
  header.payload_bytes = size - detail::envelope_bytes;
  const std::vector<std::byte> sound = detail::make_record(header, [&](std::span<std::byte> payload) {
    std::copy_n(&bytes[sizeof header], payload.size(), payload.begin());
  });
  restore(sound);
  try {
    if (detail::read_record(sound, header.kind, header.digest).payload.size() != header.payload_bytes) std::abort();
  } catch (const store_error&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
