#pragma once

#include <string>
#include <string_view>

#include "kvcache/storage/floats.hpp"
#include "kvcache/storage/fp8.hpp"
#include "kvcache/storage/int4.hpp"
#include "kvcache/storage/int8.hpp"

namespace kvcache {
namespace detail {

/// Part of every stored key, so none may change. A user's format gives its own as `name`, or has none.
template <class Format>
inline constexpr std::string_view format_name{};
template <class Format>
  requires requires { std::string_view(Format::name); }
inline constexpr std::string_view format_name<Format> = Format::name;
template <>
inline constexpr std::string_view format_name<f32> = "f32";
template <>
inline constexpr std::string_view format_name<f16> = "f16";
template <>
inline constexpr std::string_view format_name<bf16> = "bf16";
template <>
inline constexpr std::string_view format_name<fp8_e4m3> = "fp8-e4m3";
template <>
inline constexpr std::string_view format_name<fp8_e5m2> = "fp8-e5m2";
template <>
inline constexpr std::string_view format_name<unscaled<fp8_e4m3>> = "fp8-e4m3-unscaled";
template <>
inline constexpr std::string_view format_name<unscaled<fp8_e5m2>> = "fp8-e5m2-unscaled";
template <>
inline constexpr std::string_view format_name<int8> = "int8";
template <>
inline constexpr std::string_view format_name<int8::key_format> = "int8-keys";
template <>
inline constexpr std::string_view format_name<int4> = "int4";
template <>
inline constexpr std::string_view format_name<int4::key_format> = "int4-keys";

}  // namespace detail

/// Calls `visit(name, format)` for each of the library's formats.
void for_each_format(const auto& visit) {
  const auto visit_all = [&]<class... Formats>(Formats... formats) {
    (visit(detail::format_name<Formats>, formats), ...);
  };
  visit_all(f32(), f16(), bf16(), int8(), fp8_e4m3(), fp8_e5m2(), int4());
}

/// The library's spelling of a format's name, from those that people use: `FP16` gives `f16`, and `fp8` gives
/// `fp8-e4m3`. Any other name comes back in lower case.
[[nodiscard]] inline std::string canonical_format_name(std::string name) {
  for (char& letter : name) letter = 'A' <= letter && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  if (name.starts_with("fp8_")) name[3] = '-';
  if (name == "fp16" || name == "float16") return "f16";
  if (name == "fp32" || name == "float32") return "f32";
  if (name == "bfloat16") return "bf16";
  return name == "fp8" ? "fp8-e4m3" : name;
}

}  // namespace kvcache
