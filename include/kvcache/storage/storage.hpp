#pragma once

#include <concepts>
#include <type_traits>

#include "kvcache/storage/storage_format.hpp"
#include "kvcache/storage/two_centroids.hpp"

namespace kvcache {

/// A layer stores two arrays, called planes: usually its keys and its values. A storage policy gives the format of each
/// plane, and says whether the two are ordinary keys and values or those of latent attention.
template <class Storage>
concept storage_policy =
    storage_format<typename Storage::first_format> && storage_format<typename Storage::second_format> && requires {
      { Storage::is_latent } -> std::convertible_to<bool>;
    };

/// Ordinary attention: the first plane holds keys and the second values.
template <storage_format Key, storage_format Value = Key>
struct kv {
  using first_format = typename detail::for_keys<Key>::type;
  using second_format = Value;
  static constexpr bool is_latent = false;
};

/// Latent attention (MLA): the first plane is the latent vector and the second the rotary part. The
/// key is the two joined, and the value is the first.
template <storage_format Latent, storage_format Rotary = Latent>
struct latent {
  using first_format = Latent;
  using second_format = typename detail::for_keys<Rotary>::type;
  static constexpr bool is_latent = true;
};

/// `Storage`, with summaries of your own for selective reading.
template <storage_policy Storage, key_summary Summary>
struct with_summary : Storage {
  using summary = Summary;
};

namespace detail {

template <class Storage>
struct summary_for {
  using type = two_centroids;
};
template <class Storage>
  requires key_summary<typename Storage::summary>
struct summary_for<Storage> {
  using type = typename Storage::summary;
};

/// The storage policy's `key_summary`.
template <class Storage>
using summary_of = typename summary_for<Storage>::type;

/// The format of the plane that holds only key channels: the keys, or in latent attention the rotary part.
template <class Storage>
using key_format_of =
    std::conditional_t<Storage::is_latent, typename Storage::second_format, typename Storage::first_format>;

/// A storage policy whose keys stay in f16 until their block is full. See `staged_format`.
template <class Storage>
concept staged_storage = staged_format<key_format_of<Storage>>;

}  // namespace detail
}  // namespace kvcache
