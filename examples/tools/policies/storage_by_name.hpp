#pragma once

#include <algorithm>
#include <cctype>
#include <kvcache/storage/floats.hpp>
#include <kvcache/storage/fp8.hpp>
#include <kvcache/storage/int4.hpp>
#include <kvcache/storage/int8.hpp>
#include <string>
#include <vector>

namespace policies {

inline const std::vector<std::string> storage_names{"f32", "f16", "bf16", "int8", "fp8-e4m3", "fp8-e5m2", "int4"};

/// From the other names that people use, such as `FP16`.
inline std::string usual_storage_name(std::string name) {
  std::transform(name.begin(), name.end(), name.begin(),
                 [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
  if (name.starts_with("fp8_")) name[3] = '-';
  if (name == "fp16" || name == "float16") return "f16";
  if (name == "fp32" || name == "float32") return "f32";
  if (name == "bfloat16") return "bf16";
  return name == "fp8" ? "fp8-e4m3" : name;
}

/// Calls `use(format)` if `name` is one of `storage_names`.
void with_format(const std::string& name, const auto& use) {
  if (name == "f32") use(kvcache::f32());
  if (name == "f16") use(kvcache::f16());
  if (name == "bf16") use(kvcache::bf16());
  if (name == "int8") use(kvcache::int8());
  if (name == "fp8-e4m3") use(kvcache::fp8_e4m3());
  if (name == "fp8-e5m2") use(kvcache::fp8_e5m2());
  if (name == "int4") use(kvcache::int4());
}

}  // namespace policies
