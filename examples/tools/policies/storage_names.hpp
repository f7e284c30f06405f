#pragma once

#include <kvcache/storage/format_names.hpp>
#include <string>
#include <vector>

namespace policies {

inline const std::vector<std::string> storage_names = [] {
  std::vector<std::string> names;
  kvcache::for_each_format([&](std::string_view name, auto /*format*/) { names.emplace_back(name); });
  return names;
}();

}  // namespace policies
