#pragma once

#include <initializer_list>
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

  [[nodiscard]] const std::string& model_type() const { return model_type_; }
  /// Null if the type is not known.
  [[nodiscard]] const family* known() const { return family_; }
  [[nodiscard]] bool is(std::string_view type) const { return family_ != nullptr && family_->model_type == type; }
  [[nodiscard]] bool is_nested() const { return !prefix_.empty(); }
  [[nodiscard]] const nlohmann::json& all() const { return fields_; }

  /// A name may be a path, as in "attn_config/kv_n_heads". Null if the field is absent or null.
  [[nodiscard]] const nlohmann::json* find(const std::string& name) const;
  [[nodiscard]] bool is_null(const std::string& name) const {
    return fields_.contains(name) && fields_[name].is_null();
  }

  [[nodiscard]] std::optional<int> number(names field, int least = 1) const;
  /// `fallback` serves unless it is 0.
  [[nodiscard]] int required(names field, int fallback = 0) const;
  [[nodiscard]] bool flag(const char* name, bool fallback) const;
  /// Each element as text, or nothing. A string is a list of its letters.
  [[nodiscard]] std::optional<std::vector<std::string>> list(const std::string& name) const;

  [[noreturn]] void refuse(const std::string& name, const std::string& cause) const;

 private:
  nlohmann::json fields_;
  std::string prefix_;  // such as "text_config."
  std::string model_type_;
  const family* family_ = nullptr;
};

}  // namespace size
