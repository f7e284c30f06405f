#include "size/config_fields.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "files/text_file.hpp"

namespace size {
namespace {

using nlohmann::json;

/// Python writes NaN and Infinity, which are not JSON.
std::string with_finite_numbers(std::string text) {
  bool is_in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (is_in_string && text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      is_in_string = !is_in_string;
    } else if (!is_in_string) {
      if (text.compare(at, 8, "Infinity") == 0) text.replace(at, 8, "1.00e308");
      if (text.compare(at, 3, "NaN") == 0) text.replace(at, 3, "0.5");
    }
  }
  return text;
}

json parse(const std::string& path) {
  const auto limit_depth = [](int depth, json::parse_event_t /*event*/, const json& /*value*/) {
    if (depth > 64) throw std::runtime_error("it is nested more than 64 deep");
    return true;
  };
  try {
    return json::parse(with_finite_numbers(files::read_whole_text(path, 16)), limit_depth, true, true);
  } catch (const json::exception& error) {
    const std::string message = error.what();
    throw std::runtime_error("it is not JSON: " + message.substr(message.find("] ") + 2, 200));
  }
}

}  // namespace

config_fields::config_fields(const std::string& path) : fields_(std::make_shared<json>(parse(path))) {
  if (!all().is_object()) throw std::runtime_error("it is not a JSON object");
  for (const std::string part : {"", "thinker_config", "text_config", "llm_config", "language_config"}) {
    if (!part.empty()) {
      if (find(part) == nullptr) continue;
      if (!all()[part].is_object()) refuse(part, "must be an object");
      fields_ = {fields_, find(part)};
      prefix_ += part + ".";
    }
    if (const json* type = find("model_type"); type != nullptr && type->is_string())
      model_type_ = type->get<std::string>();
  }
  family_ = family_of(model_type_);
}

config_fields config_fields::overridden_by(const std::string& path) const {
  if (const json* fields = find(path); fields == nullptr || !fields->is_object()) refuse(path, "must be an object");
  config_fields layer = *this;
  layer.overrides_ = path + "/";
  return layer;
}

family config_fields::defaults() const {
  family usual = family_ != nullptr ? *family_ : family{"", pattern::all_full};
  if (prefix_.empty()) usual.layers = usual.query_heads = usual.hidden_size = 0;
  if (is_null("num_key_value_heads")) usual.kv_heads = 0;
  if (is_null("head_dim")) usual.head_size = 0;
  return usual;
}

std::string config_fields::path_of(const std::string& name) const {
  return at(overrides_ + name) != nullptr ? overrides_ + name : name;
}

const json* config_fields::at(const std::string& path) const {
  const json::json_pointer pointer("/" + path);
  return all().contains(pointer) ? &all()[pointer] : nullptr;
}

const json* config_fields::find(const std::string& name) const { return is_null(name) ? nullptr : at(path_of(name)); }

bool config_fields::is_null(const std::string& name) const {
  const json* value = at(path_of(name));
  return value != nullptr && value->is_null();
}

std::optional<int> config_fields::number(names field, int least) const {
  for (const char* name : field) {
    const json* value = find(name);
    if (value == nullptr) continue;
    const double count = value->is_number() ? value->get<double>() : -1;
    if (count < least || count > 2e9 || count != std::floor(count))
      refuse(name, "(" + value->dump().substr(0, 40) + ") must be a whole number from " + std::to_string(least) +
                       " to 2000000000");
    return static_cast<int>(count);
  }
  return std::nullopt;
}

int config_fields::required(names field, int fallback) const {
  const int found = number(field).value_or(fallback);
  if (found == 0) refuse(*field.begin(), "is missing");
  return found;
}

bool config_fields::flag(const char* name, bool fallback) const {
  const json* value = find(name);
  if (value != nullptr && !value->is_boolean()) refuse(name, "must be true or false");
  return value != nullptr ? value->get<bool>() : fallback;
}

std::optional<std::vector<std::string>> config_fields::list(const std::string& name) const {
  const json* value = find(name);
  if (value == nullptr) return std::nullopt;
  std::vector<std::string> items;
  if (value->is_string()) {
    for (const char letter : value->get<std::string>()) items.emplace_back(1, letter);
    return items;
  }
  if (!value->is_array()) refuse(name, "must be a list");
  for (const json& item : *value) items.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  return items;
}

std::optional<std::string> config_fields::entry(const std::string& name, int layer) const {
  const auto items = list(name);
  if (!items) return std::nullopt;
  if (std::ssize(*items) <= layer) refuse(name, "has fewer entries than there are layers");
  return (*items)[static_cast<std::size_t>(layer)];
}

void config_fields::refuse(const std::string& name, const std::string& cause) const {
  std::string shown = prefix_ + path_of(name);
  std::replace(shown.begin(), shown.end(), '/', '.');
  throw std::runtime_error(shown + " " + cause);
}

}  // namespace size
