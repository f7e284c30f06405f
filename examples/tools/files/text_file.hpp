#pragma once

#include <cstddef>
#include <string>

namespace files {

/// About the first `max_bytes` of a file in UTF-8, or in UTF-16 with a byte-order mark, as UTF-8 with
/// line feeds and no mark. The path `-` is standard input.
[[nodiscard]] std::string read_text(const std::string& path, std::size_t max_bytes);

/// The same, but it refuses a longer file.
[[nodiscard]] std::string read_whole_text(const std::string& path, std::size_t max_mib);

}  // namespace files
