#pragma once

#include <optional>
#include <string>

#include "llm/model_files.hpp"

namespace llm {

/// Lays out one user turn for a chat model. It does not run the model's Jinja template: it recognises
/// the template's format (ChatML, Llama 3 or Zephyr) and its default system prompt, or else throws.
class chat_template {
 public:
  explicit chat_template(const model_files& files);

  [[nodiscard]] std::string apply(const std::optional<std::string>& system, const std::string& user) const;

 private:
  /// A turn is `before_role`, the role, `after_role`, the text and `after_text`.
  struct format {
    const char* start;
    const char* before_role;
    const char* after_role;
    const char* after_text;
  };

  format format_{};
  std::optional<std::string> default_system_;
};

}  // namespace llm
