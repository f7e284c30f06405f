#include "quality/study.hpp"

#include <unistd.h>

#include <iostream>

namespace quality {

nlohmann::ordered_json describe(const contender& chosen, std::size_t tokens) {
  nlohmann::ordered_json line{{"storage", chosen.storage}, {"eviction", chosen.eviction.name}};
  if (chosen.eviction.streams()) line["budget"] = chosen.eviction.budget;
  if (chosen.read_share) line["read_share"] = *chosen.read_share;
  line["tokens"] = tokens;
  return line;
}

void show_progress(std::size_t before, std::size_t done, std::size_t all) {
  const bool rewrites = ::isatty(STDERR_FILENO) != 0 && done != all;
  if (rewrites || before * 10 / all != done * 10 / all)
    std::cerr << done << " of " << all << " tokens" << (rewrites ? '\r' : '\n');
}

}  // namespace quality
