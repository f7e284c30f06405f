#pragma once

#include <string_view>

namespace kvcache {

/// The build and the packages read the version from this line.
inline constexpr std::string_view version = "0.1.0";

}  // namespace kvcache
