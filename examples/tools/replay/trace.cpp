#include "replay/trace.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "files/text_file.hpp"

namespace replay {
namespace {

using nlohmann::json;

constexpr std::size_t largest_file_mib = 1024;
constexpr int longest_text = 16 << 20;

std::string shown(const json& value) { return value.is_structured() ? value.type_name() : value.dump().substr(0, 40); }

const json& field(const json& line, const std::string& name) {
  if (!line.contains(name)) throw std::runtime_error(name + " is missing");
  return line[name];
}

json parse(const std::string& text) {
  try {
    return json::parse(text);
  } catch (const json::exception& error) {
    const std::string message = error.what();
    throw std::runtime_error("it is not one JSON object: " + message.substr(message.find(": ") + 2, 160));
  }
}

int count_in(const json& line, const std::string& name) {
  const json& value = field(line, name);
  const double count = value.is_number() ? value.get<double>() : -1;
  if (count < 0 || count > longest_text || count != std::floor(count))
    throw std::runtime_error(name + " (" + shown(value) + ") must be a whole number from 0 to " +
                             std::to_string(longest_text));
  return static_cast<int>(count);
}

class line_reader {
 public:
  explicit line_reader(const trace_units& units) : units_(units) {}

  request read(const std::string& text) {
    const json line = parse(text);
    if (!line.is_object()) throw std::runtime_error("it is not one JSON object");
    const json& time = field(line, "timestamp");
    if (!time.is_number() || std::abs(time.get<double>() * units_.timestamp_ms) > 1e15)
      throw std::runtime_error("timestamp (" + shown(time) + ") must be a number, and at most 1e15 milliseconds");
    request made{.arrival_ms = time.get<double>() * units_.timestamp_ms,
                 .input_length = count_in(line, "input_length"),
                 .output_length = count_in(line, "output_length"),
                 .ids = {},
                 .tokens_per_id = units_.tokens_per_id};

    const json& ids = field(line, "hash_ids");
    if (!ids.is_array()) throw std::runtime_error("hash_ids (" + shown(ids) + ") must be a list");
    const auto full = static_cast<std::size_t>(made.input_length / made.tokens_per_id);
    if (ids.size() != full && ids.size() != full + (made.input_length % made.tokens_per_id != 0 ? 1 : 0)) {
      throw std::runtime_error("hash_ids has " + std::to_string(ids.size()) + " ids, but must have one for each " +
                               std::to_string(made.tokens_per_id) + " of the " + std::to_string(made.input_length) +
                               " input tokens; --tokens-per-id sets another number");
    }
    for (const json& id : ids) {
      const std::string name = name_of(id);
      if (made.ids.size() == full) break;
      const std::int32_t parent = made.ids.empty() ? -1 : made.ids.back();
      made.ids.push_back(
          prefixes_.try_emplace({parent, name}, static_cast<std::int32_t>(prefixes_.size())).first->second);
    }
    return made;
  }

 private:
  static std::string name_of(const json& id) {
    if (id.is_string()) return id.get<std::string>();
    if (id.is_number_integer()) return id.dump();
    // A larger one has lost digits.
    if (id.is_number() && std::abs(id.get<double>()) < 0x1p53 && id.get<double>() == std::floor(id.get<double>()))
      return std::to_string(id.get<std::int64_t>());
    throw std::runtime_error("an id (" + shown(id) + ") must be a string, or a whole number of up to 64 bits");
  }

  trace_units units_;
  std::map<std::pair<std::int32_t, std::string>, std::int32_t> prefixes_;
};

}  // namespace

std::vector<kvcache::token_id> request::tokens() const {
  std::vector<kvcache::token_id> all(static_cast<std::size_t>(input_length + output_length), -1);
  for (auto next = all.begin(); const std::int32_t id : ids) next = std::fill_n(next, tokens_per_id, id);
  return all;
}

trace by_arrival(const trace& requests) {
  std::multimap<double, const request*> arrivals;
  for (const request& next : requests) arrivals.emplace(next.arrival_ms, &next);
  trace ordered;
  for (const auto& [time, next] : arrivals) ordered.push_back(*next);
  return ordered;
}

trace read_trace(const std::string& path, const trace_units& units) {
  std::istringstream lines(files::read_whole_text(path, largest_file_mib));
  line_reader reader(units);
  trace requests;
  std::string line;
  for (std::size_t number = 1; std::getline(lines, line); ++number) {
    if (line.find_first_not_of(" \t\x1A") == std::string::npos) continue;
    try {
      requests.push_back(reader.read(line));
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(path + ", line " + std::to_string(number) + ": " + error.what());
    }
  }
  if (requests.empty()) throw std::runtime_error(path + " has no requests");
  return requests;
}

}  // namespace replay
