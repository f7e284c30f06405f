#include "size/quantities.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <iomanip>
#include <regex>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace size {
namespace {

constexpr std::string_view prefixes = "kmgtpe";

/// The number, and what follows it. Separators count only between groups of three, so that `1,5` is refused.
std::pair<long double, std::string> split(const std::string& text, const std::string& flag,
                                          const std::string& examples) {
  static const std::regex form(
      R"(\s*\+?((?:\d{1,3}(?:[,_' ]\d{3})+|\d+|(?=\.))(?:\.\d+)?(?:[eE]\+?\d{1,3})?)\s*([a-zA-Z]*)\s*)");
  std::smatch parts;
  if (text.size() > 64 || !std::regex_match(text, parts, form))
    throw std::runtime_error(flag + " (" + text.substr(0, 64) + ") must be like " + examples);
  std::string digits = parts[1];
  std::erase_if(digits, [](char letter) { return std::string_view(",_' ").find(letter) != std::string_view::npos; });
  return {std::stold(digits), parts[2]};
}

std::string lowered(std::string text) {
  std::transform(text.begin(), text.end(), text.begin(),
                 [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
  return text;
}

std::uint64_t whole(long double value, const std::string& text, const std::string& flag) {
  if (std::round(value) >= 0x1p64L) throw std::runtime_error(flag + " (" + text + ") overflows 64 bits");
  if (value < 1) throw std::runtime_error(flag + " (" + text + ") must be at least 1");
  return static_cast<std::uint64_t>(std::round(value));
}

std::string scaled(std::uint64_t bytes, double base, const std::string& suffix) {
  auto value = static_cast<double>(bytes) / base;
  std::size_t power = 0;
  for (; value >= 999.5; ++power) value /= base;
  std::ostringstream text;
  text << std::setprecision(3) << value << ' '
       << (power == 0 && base == 1000 ? 'k' : static_cast<char>(std::toupper(prefixes[power]))) << suffix;
  return text.str();
}

}  // namespace

std::uint64_t read_count(const std::string& text, const std::string& flag) {
  const std::string examples = "4096, 128,000, 128k (128,000) or 128K (131,072)";
  auto [value, unit] = split(text, flag, examples);
  if (!unit.empty()) {
    const std::size_t power =
        unit.size() == 1 || unit.substr(1) == "i" ? prefixes.find(lowered(unit)[0]) : std::string_view::npos;
    if (power > 2) throw std::runtime_error(flag + " (" + text + ") must be like " + examples);
    value *= std::pow(unit == lowered(unit) && unit.size() == 1 ? 1000.0L : 1024.0L, static_cast<int>(power) + 1);
  } else if (value != std::floor(value) || (text.find('.') != std::string::npos && text.size() - text.find('.') == 4 &&
                                            lowered(text).find('e') == std::string::npos)) {
    throw std::runtime_error(flag + " (" + text + ") must be a whole number, like " + examples);
  }
  return whole(value, text, flag);
}

std::uint64_t read_bytes(const std::string& text, const std::string& flag) {
  const std::string examples = "80GB, 80 GiB or 512MiB";
  auto [value, unit] = split(text, flag, examples);
  unit = lowered(unit);
  if (!unit.empty() && unit != "b" && unit != "bytes") {
    const std::size_t power = prefixes.find(unit[0]);
    const std::string rest = unit.substr(1);
    if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "i" || rest == "ib"))
      throw std::runtime_error(flag + " (" + text + ") must be like " + examples);
    value *= std::pow(rest == "b" ? 1000.0L : 1024.0L, static_cast<int>(power) + 1);
  }
  return whole(value, text, flag);
}

std::string with_commas(std::uint64_t count) {
  std::string text = std::to_string(count);
  for (std::size_t end = text.size(); end > 3; end -= 3) text.insert(end - 3, ",");
  return text;
}

std::string in_units(std::uint64_t bytes) {
  return bytes < 1000 ? std::to_string(bytes) + " B"
                      : scaled(bytes, 1000, "B") + " (" + scaled(bytes, 1024, "iB") + ")";
}

}  // namespace size
