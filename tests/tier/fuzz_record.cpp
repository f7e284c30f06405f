// A libFuzzer target for all that reads stored bytes. A fuzzer cannot guess a checksum, so each input is also tried
// in a sound envelope.

#include <cstdlib>

#include "tier/rig.hpp"

namespace {

using namespace kvcache;

const sequence_owner owner{.identity = test::identity, .salt = "a"};

/// Whatever is accepted must be a sequence that can go on, and whatever is refused must change nothing.
void restore(std::span<const std::byte> bytes) {
  static test::rig<kv<int8, int4>, budget<>> subject(test::small_config({24, 24, 0}),
                                                     budget<>({.tokens = 48, .recent = 4}));
  auto& cache = subject.cache;
  try {
    if (const auto id = restore_sequence(cache, bytes, owner)) {
      for (const token_id token : std::array<token_id, 20>{}) {
        if (cache.length(*id) == detail::longest_sequence || !cache.reserve(*id, 1)) break;
        cache.prepare();
        cache.commit(*id, {&token, 1});
      }
      cache.release(*id);
    }
  } catch (const store_error&) {  // NOLINT(bugprone-empty-catch): a refusal is right
  }
  if (cache.statistics().free_blocks != cache.statistics().blocks) std::abort();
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
    if (detail::read_record(sound, detail::record_kind::block, header.digest).payload.size() != header.payload_bytes)
      std::abort();
  } catch (const store_error&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}
