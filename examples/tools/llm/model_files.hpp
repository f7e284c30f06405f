#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>

#include "llm/hub.hpp"

namespace llm {

/// The files of a model, in a folder or on the hub.
class model_files {
 public:
  explicit model_files(std::string name_or_folder);

  /// Whether `file` names a file in one folder. Check any name that a model's own files give.
  [[nodiscard]] static bool is_plain_name(const std::string& file);
  /// Without the JSON library's prefix.
  [[nodiscard]] static std::string plain_message(const std::exception& error);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::optional<std::filesystem::path> find(const std::string& file) const;
  /// Throws if there is no such file.
  [[nodiscard]] std::filesystem::path path(const std::string& file) const;

  /// Returns what `reader` makes of a JSON file, and puts the file's name on any error.
  template <class Reader>
  [[nodiscard]] auto read_json(const std::string& file, const Reader& reader) const {
    const std::filesystem::path found = path(file);
    try {
      return reader(parse(found));
    } catch (const std::exception& error) {
      const std::string cause = plain_message(error);
      throw std::runtime_error(cause.find(found.string()) != std::string::npos ? cause : found.string() + ": " + cause);
    }
  }

 private:
  static nlohmann::json parse(const std::filesystem::path& file);

  std::string name_;
  std::optional<hub_model> hub_;
};

/// A field of a JSON object, or `fallback` if it is absent or null. Errors name the field.
template <class T>
T field(const nlohmann::json& object, const std::string& key, const std::optional<T>& fallback = std::nullopt) {
  const auto found = object.find(key);
  if (found == object.end() || found->is_null()) {
    if (fallback) return *fallback;
    throw std::runtime_error(key + " is missing");
  }
  try {
    return found->template get<T>();
  } catch (const nlohmann::json::type_error&) {
    throw std::runtime_error(key + " cannot be " + found->dump());
  }
}

}  // namespace llm
