#pragma once

// The environment variables of huggingface_hub, with the meanings that it gives them.

#include <filesystem>
#include <string>

namespace llm::hub_settings {

[[nodiscard]] std::filesystem::path cache_folder();
/// With no slash at its end.
[[nodiscard]] std::string endpoint();
/// Empty if there is none, or it is not to be sent.
[[nodiscard]] std::string token();
[[nodiscard]] bool is_offline();
[[nodiscard]] long etag_timeout_seconds();
[[nodiscard]] long download_timeout_seconds();

}  // namespace llm::hub_settings
