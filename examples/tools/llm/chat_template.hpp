#pragma once

#include <optional>
#include <string>
#include <vector>

#include "llm/model_files.hpp"

namespace llm {

/// Lays out each prompt as a user's turn that awaits its answer, as Transformers' `apply_chat_template` does: the
/// model's own template runs in Jinja's sandbox, in a Python process. Errors point to `--raw`.
[[nodiscard]] std::vector<std::string> apply_chat_template(const model_files& files,
                                                           const std::optional<std::string>& system,
                                                           const std::vector<std::string>& prompts);

}  // namespace llm
