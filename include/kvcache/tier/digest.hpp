#pragma once

#include <openssl/evp.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kvcache/core/error.hpp"
#include "kvcache/core/keep_window.hpp"
#include "kvcache/prefix/block_key.hpp"
#include "kvcache/storage/format_names.hpp"
#include "kvcache/tier/block_store.hpp"

static_assert(std::endian::native == std::endian::little, "kvcache's stored format is little-endian");

namespace kvcache {

/// What stored keys and values depend on, beside the cache's own shape and format.
struct model_identity {
  /// Required. It must change with all that changes the keys: the weights, their precision, RoPE's scaling.
  std::string model{};
  /// Under tensor parallelism: which part of the heads this cache has.
  int shard = 0;
  int shards = 1;
};

namespace detail {

/// SHA-256 of fields. A number is 8 bytes, and any other field has its size first, so no two lists give the same bytes.
class digest_of {
 public:
  digest_of& add(std::int64_t number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
    return *this;
  }
  digest_of& add(std::span<const std::byte> field) {
    add(std::ssize(field));
    bytes_.append(reinterpret_cast<const char*>(field.data()), field.size());
    return *this;
  }
  digest_of& add(std::string_view text) { return add(std::as_bytes(std::span(text.data(), text.size()))); }

  [[nodiscard]] block_digest finish() const {
    block_digest digest{};
    require<store_error>(EVP_Digest(bytes_.data(), bytes_.size(), reinterpret_cast<unsigned char*>(digest.data()),
                                    nullptr, EVP_sha256(), nullptr) == 1,
                         "OpenSSL has no SHA-256");
    return digest;
  }

 private:
  std::string bytes_;
};

[[nodiscard]] inline block_digest scope_digest(const block_digest& cache, scope_ref scope) {
  return digest_of().add("scope").add(cache).add(std::get<0>(scope)).add(std::get<1>(scope)).finish();
}

[[nodiscard]] inline block_digest prefix_digest(const block_digest& parent, const block_key& key) {
  digest_of fields;
  fields.add("prefix").add(parent).add(std::as_bytes(key.tokens));
  for (const media_range& range : key.media) {
    fields.add(range.begin).add(range.end).add(range.digest);
    if (range.is_bidirectional) fields.add("bidirectional");
  }
  return fields.finish();
}

[[nodiscard]] constexpr bool is_window_or_all(const keep_rule& keeps) noexcept {
  return keeps.name() == keep_all::name || keeps.name() == keep_window::name;
}

/// Names one block of the layers that have this keep rule. A window is known by its size alone, and full attention
/// as a window of 0.
[[nodiscard]] inline block_digest record_digest(const block_digest& prefix, const keep_rule& keeps) {
  digest_of fields;
  fields.add("block").add(prefix).add(keeps.tokens());
  if (!is_window_or_all(keeps)) fields.add(keeps.name());
  return fields.finish();
}

/// Names the states after a prefix.
[[nodiscard]] inline block_digest checkpoint_digest(const block_digest& prefix) {
  return digest_of().add("checkpoint").add(prefix).finish();
}

}  // namespace detail
}  // namespace kvcache
