#pragma once

// Numbers as people type and read them. The readers throw with the flag's name.

#include <cstdint>
#include <string>

namespace size {

/// `128000`, `128,000`, `1e6`, `128k` or `1.5m`. As in vLLM, `k` and `m` are powers of 1,000, and `K` and `M` of 1,024.
[[nodiscard]] std::uint64_t read_count(const std::string& text, const std::string& flag);

/// `80GB` is in powers of 1,000, and `80 GiB` or `80G` in powers of 1,024, in either case.
[[nodiscard]] std::uint64_t read_bytes(const std::string& text, const std::string& flag);

[[nodiscard]] std::string with_commas(std::uint64_t count);
/// Such as "41.9 GB (39.1 GiB)".
[[nodiscard]] std::string in_units(std::uint64_t bytes);

}  // namespace size
