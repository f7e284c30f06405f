#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace replay {

/// A line of figures for each run, by capacity and then by policy.
using results = std::vector<nlohmann::ordered_json>;

/// Hit rates, with a row for each capacity and a column for each policy.
void print_hit_rates(const results& lines, std::size_t policies);
void print_timed(const results& lines);

/// Draws the hit rates as SVG.
void draw(const results& lines, std::size_t policies, const std::string& path);

}  // namespace replay
