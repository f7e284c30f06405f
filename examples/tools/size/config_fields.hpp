#pragma once

#include <initializer_list>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "size/families.hpp"

namespace size {

/// The part of a Hugging Face config.json that describes the text model. Every error names its field.
class config_fields {
 public:
  /// A field goes by several names in different families. The first is the usual one.
  using names = std::initializer_list<const char*>;

  explicit config_fields(const std::string& path);

  /// The config as one layer sees it: the fields of the object at `path` take the place of the model's.
  [[nodiscard]] config_fields overridden_by(const std::string& path) const;
  [[nodiscard]] bool is_overridden(const std::string& name) const { return path_of(name) != name; }

  [[nodiscard]] const std::string& model_type() const { return model_type_; }
  /// Null if the type is not known.
  [[nodiscard]] const family* known() const { return family_; }
  [[nodiscard]] bool is(std::string_view type) const { return family_ != nullptr && family_->model_type == type; }
  /// The defaults that the config leaves to its class.
  [[nodiscard]] family defaults() const;
  [[nodiscard]] const nlohmann::json& all() const { return *fields_; }

  /// A name may be a path, as in "block_configs/3/attention". Null if the field is absent or null.
  [[nodiscard]] const nlohmann::json* find(const std::string& name) const;
  [[nodiscard]] bool is_null(const std::string& name) const;

  [[nodiscard]] std::optional<int> number(names field, int least = 1) const;
  /// `fallback` serves unless it is 0.
  [[nodiscard]] int required(names field, int fallback = 0) const;
  [[nodiscard]] bool flag(const char* name, bool fallback) const;
  /// Each element as text, or nothing. A string is a list of its letters.
  [[nodiscard]] std::optional<std::vector<std::string>> list(const std::string& name) const;
  /// One layer's element of such a list, which must be long enough.
  [[nodiscard]] std::optional<std::string> entry(const std::string& name, int layer) const;

  [[noreturn]] void refuse(const std::string& name, const std::string& cause) const;

 private:
  [[nodiscard]] std::string path_of(const std::string& name) const;
  /// Null only if the field is absent.
  [[nodiscard]] const nlohmann::json* at(const std::string& path) const;

  std::shared_ptr<const nlohmann::json> fields_;
  std::string overrides_;  // such as "per_layer_config/3/"
  std::string prefix_;     // such as "text_config."
  std::string model_type_;
  const family* family_ = nullptr;
};

}  // namespace size
