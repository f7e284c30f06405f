#include "replay/output.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <iostream>

namespace replay {

using std::setw;

namespace {

/// Such as "lru", or with a checkpoint every 512 tokens, "lru/512".
std::string policy_of(const nlohmann::ordered_json& line) {
  const std::size_t spacing = line.value("checkpoint_spacing", std::size_t{0});
  return line["eviction"].get<std::string>() + (spacing != 0 ? "/" + std::to_string(spacing) : "");
}

}  // namespace

void print_hit_rates(const results& lines, std::size_t policies) {
  std::cout << "Reused prompt tokens / all prompt tokens, in blocks of " << lines[0]["block_size"] << " tokens\n\n"
            << setw(9) << "blocks";
  const auto column = [&](std::size_t index) {
    return setw(std::max(10, 2 + static_cast<int>(policy_of(lines[index]).size())));
  };
  for (std::size_t index = 0; index < policies; ++index) std::cout << column(index) << policy_of(lines[index]);
  for (std::size_t index = 0; index < lines.size(); ++index) {
    if (index % policies == 0) std::cout << '\n' << setw(9) << lines[index]["capacity_blocks"].get<std::size_t>();
    std::cout << column(index) << std::fixed << std::setprecision(4) << lines[index]["hit_rate"].get<double>();
  }
  std::cout << '\n';
  for (const auto& line : lines) {
    if (!line.contains("lru_blocks")) continue;
    std::cout << "lru needs " << line["lru_blocks"].dump() << " blocks for the hits of " << policy_of(line) << " with "
              << line["capacity_blocks"].dump() << ".\n";
  }
}

void print_timed(const results& lines) {
  std::cout << "Simulated, for a 70B model with 8-bit weights on " << lines[0]["gpus"] << " x H200, in blocks of "
            << lines[0]["block_size"] << " tokens\n\n"
            << "   blocks    policy    memory  hit rate  first token, ms: median       P99  tokens/s  concurrency  "
               "wasted  preempted\n";
  for (const auto& line : lines) {
    const auto cell = [&](const char* name, int width, int digits, double factor = 1) {
      std::cout << setw(width) << std::fixed << std::setprecision(digits) << factor * line[name].get<double>();
    };
    cell("capacity_blocks", 9, 0);
    std::cout << setw(10) << line["eviction"].get<std::string>() << setw(10) << line["memory"].get<std::string>();
    cell("hit_rate", 10, 4);
    cell("ttft_median_ms", 25, 0);
    cell("ttft_p99_ms", 10, 0);
    cell("tokens_per_s", 10, 0);
    cell("concurrency", 13, 1);
    cell("wasted_share", 7, 1, 100);
    std::cout << '%';
    cell("preemptions", 11, 0);
    std::cout << '\n';
  }
}

void draw(const results& lines, std::size_t policies, const std::string& path) {
  constexpr std::array colors{"#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#7f7f7f"};
  const auto octave = [](const auto& line) { return std::log2(line["capacity_blocks"].template get<double>()); };
  double top = 0.05;
  for (const auto& line : lines) top = std::max(top, std::ceil(line["hit_rate"].get<double>() * 20) / 20);
  const double octaves = std::max(1e-9, octave(lines.back()) - octave(lines.front()));
  const auto x_of = [&](const auto& line) { return 70 + 440 * (octave(line) - octave(lines.front())) / octaves; };
  const auto y_of = [&](double rate) { return 300 - 280 * rate / top; };

  std::ofstream file(path);
  const auto text = [&](double x, double y, const auto& words, const char* anchor, const char* color = "black") {
    file << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "' fill='" << color << "'>" << words
         << "</text>\n";
  };
  file << std::setprecision(4)
       << "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 620 350' width='620' font-family='sans-serif' "
          "font-size='12'>\n"
       << "<rect width='620' height='350' fill='white'/>\n";
  for (int tick = 0; tick <= 5; ++tick) {
    file << "<path d='M60 " << y_of(top * tick / 5) << "H520' stroke='#ddd'/>\n";
    text(54, y_of(top * tick / 5) + 4, top * tick / 5, "end");
  }
  text(10, 12, "hit rate", "start");
  text(290, 340, "blocks of " + lines[0]["block_size"].dump() + " tokens", "middle");
  for (std::size_t policy = 0; policy < policies; ++policy) {
    const char* color = colors.at(policy % colors.size());
    text(535, 30 + 18 * static_cast<double>(policy), policy_of(lines[policy]), "start", color);
    std::string points;
    for (std::size_t index = policy; index < lines.size(); index += policies) {
      const double x = x_of(lines[index]);
      const double y = y_of(lines[index]["hit_rate"].get<double>());
      points += std::to_string(std::lround(x)) + "," + std::to_string(std::lround(y)) + " ";
      file << "<circle cx='" << x << "' cy='" << y << "' r='3' fill='" << color << "'/>\n";
      if (policy == 0) text(x, 320, lines[index]["capacity_blocks"].dump(), "middle");
    }
    file << "<polyline points='" << points << "' fill='none' stroke-width='2' stroke='" << color << "'/>\n";
  }
  if (!(file << "</svg>\n" << std::flush))
    throw std::runtime_error("cannot write " + path + ": " + std::strerror(errno));
}

}  // namespace replay
