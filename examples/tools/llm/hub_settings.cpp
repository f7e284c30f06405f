#include "llm/hub_settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "files/text_file.hpp"
#include "llm/pattern.hpp"

namespace llm::hub_settings {
namespace {

std::string variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

bool is_true(const std::string& value) { return pattern(R"(\A(?i:1|on|yes|true)\z)").find(value).has_value(); }

/// As Python's `expanduser`: `~` or `~name` at the start is a home folder.
std::string with_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::string user = path.substr(1, std::min(path.find('/'), path.size()) - 1);
  const passwd* entry = user.empty() ? ::getpwuid(::getuid()) : ::getpwnam(user.c_str());
  const std::string listed = entry != nullptr ? entry->pw_dir : "~" + user;
  return (user.empty() ? variable("HOME", listed) : listed) + path.substr(1 + user.size());
}

/// As Python's `expandvars`: `$NAME` and `${NAME}` are replaced if they are set.
std::string with_variables(const std::string& path) {
  if (path.find('$') == std::string::npos) return path;  // which need not be UTF-8
  std::string expanded;
  for (const auto& [text, is_variable] : pattern(R"(\$([A-Za-z0-9_]+|\{[^}]*\}))").split(path)) {
    const char* value = nullptr;
    if (is_variable)
      value = std::getenv(std::string(text[1] == '{' ? text.substr(2, text.size() - 3) : text.substr(1)).c_str());
    expanded += value != nullptr ? value : text;
  }
  return expanded;
}

std::string path_in(const char* name, const std::string& fallback) {
  return with_variables(with_home(variable(name, fallback)));
}

std::string home() { return path_in("HF_HOME", variable("XDG_CACHE_HOME", "~/.cache") + "/huggingface"); }

std::string cleaned(std::string token) {
  std::erase_if(token, [](unsigned char letter) { return letter <= ' '; });
  return token;
}

long seconds_in(const char* name) {
  const long seconds = std::strtol(variable(name).c_str(), nullptr, 10);
  return seconds > 0 ? std::min(seconds, 1'000'000L) : 10;
}

}  // namespace

std::filesystem::path cache_folder() {
  return path_in("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", home() + "/hub"));
}

std::string endpoint() {
  const std::string url = variable("HF_ENDPOINT", "https://huggingface.co");
  return url.substr(0, url.find_last_not_of('/') + 1);
}

std::string token() {
  if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return "";
  if (std::string given = cleaned(variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN"))); !given.empty())
    return given;
  const std::string file = path_in("HF_TOKEN_PATH", home() + "/token");
  return std::filesystem::exists(file) ? cleaned(files::read_whole_text(file, 1)) : "";
}

bool is_offline() { return is_true(variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE"))); }

long etag_timeout_seconds() { return seconds_in("HF_HUB_ETAG_TIMEOUT"); }

long download_timeout_seconds() { return seconds_in("HF_HUB_DOWNLOAD_TIMEOUT"); }

}  // namespace llm::hub_settings
