#pragma once

// Gives a call the fields of `request_options` as keywords.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <kvcache/manager/requests.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "module.hpp"

namespace kvcache::python {

using tokens = std::vector<token_id>;
using text = std::variant<std::string, nb::bytes>;

[[nodiscard]] inline std::string_view view_of(const text& given) {
  if (const auto* bytes = std::get_if<nb::bytes>(&given)) return {bytes->c_str(), bytes->size()};
  return std::get<std::string>(given);
}

/// A `media_range` that owns its digest.
struct owned_media {
  std::int32_t begin;
  std::int32_t end;
  std::string digest;
  bool is_bidirectional;
};

template <class Duration>
[[nodiscard]] Duration from_seconds(const char* name, double seconds) {
  detail::require(0 <= seconds && seconds <= 1e9, name, " must be between 0 and a billion seconds");
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

/// Binds `call(leading..., options)`. `names` are the `nb::arg`s of the leading arguments.
template <class... Leading>
void def_request(auto& scope, const char* name, const char* doc, auto call, const auto&... names) {
  const auto with_options = [call](Leading... leading, const text& salt, const text& adapter,
                                   const std::vector<owned_media>& media, double time_to_live, cache_priority priority,
                                   bool do_not_cache, std::optional<std::size_t> cache_up_to,
                                   std::optional<std::size_t> chunk, std::int32_t budget, bool is_resumed,
                                   bool is_deferred, bool is_encoder, std::optional<std::size_t> full_read_tokens) {
    std::vector<media_range> ranges;
    ranges.reserve(media.size());
    for (const owned_media& each : media) ranges.push_back({each.begin, each.end, each.digest, each.is_bidirectional});
    return call(leading...,
                request_options{.salt = view_of(salt),
                                .adapter = view_of(adapter),
                                .media = ranges,
                                .time_to_live = from_seconds<std::chrono::nanoseconds>("time_to_live", time_to_live),
                                .priority = priority,
                                .do_not_cache = do_not_cache,
                                .cache_up_to = cache_up_to.value_or(SIZE_MAX),
                                .chunk = chunk.value_or(SIZE_MAX),
                                .budget = budget,
                                .is_resumed = is_resumed,
                                .is_deferred = is_deferred,
                                .is_encoder = is_encoder,
                                .full_read_tokens = full_read_tokens.value_or(SIZE_MAX)});
  };
  scope.def(name, with_options, names..., nb::kw_only(), "salt"_a = "", "adapter"_a = "", "media"_a = nb::tuple(),
            "time_to_live"_a = 0.0, "priority"_a = cache_priority::normal, "do_not_cache"_a = false,
            "cache_up_to"_a = nb::none(), "chunk"_a = nb::none(), "budget"_a = 0, "is_resumed"_a = false,
            "is_deferred"_a = false, "is_encoder"_a = false, "full_read_tokens"_a = nb::none(), doc);
}

}  // namespace kvcache::python
