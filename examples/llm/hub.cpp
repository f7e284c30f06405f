#include "llm/hub.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "llm/pattern.hpp"

namespace llm {
namespace {

namespace fs = std::filesystem;

std::string environment(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

std::string lower_case(std::string text) {
  std::transform(text.begin(), text.end(), text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

std::string first_word_of(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

fs::path hub_home() {
  return environment("HF_HOME", environment("XDG_CACHE_HOME", environment("HOME", ".") + "/.cache") + "/huggingface");
}

bool is_offline() {
  const std::string value = lower_case(environment("HF_HUB_OFFLINE"));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

/// A file of this process's own, removed unless it has been renamed.
class scratch_file {
 public:
  explicit scratch_file(const fs::path& stem)
      : path_(stem.string() + "." + std::to_string(::getpid()) + ".incomplete") {}
  scratch_file(const scratch_file&) = delete;
  scratch_file& operator=(const scratch_file&) = delete;
  ~scratch_file() {
    std::error_code ignored;
    fs::remove(path_, ignored);
  }
  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// Options go through curl's standard input, so no shell reads them and no process list shows a token.
void curl(const std::string& url, const fs::path& output, const char* options) {
  std::ostringstream config;
  config << options << "location\ngloboff\nconnect-timeout = 30\nurl = " << std::quoted(url)
         << "\noutput = " << std::quoted(output.string()) << '\n';
  if (const std::string token = environment("HF_TOKEN", first_word_of(hub_home() / "token")); !token.empty()) {
    config << "header = " << std::quoted("Authorization: Bearer " + token) << '\n';
  }
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant
  FILE* input = ::popen("command -v curl >/dev/null && exec curl --config -; cat >/dev/null; exit 127", "w");
  if (input == nullptr) throw std::runtime_error("could not start curl");
  std::fputs(config.str().c_str(), input);
  const int status = ::pclose(input);
  if (status == 0) return;
  throw std::runtime_error("could not download " + url + (WEXITSTATUS(status) == 127 ? ": curl is not installed" : ""));
}

struct remote_file {
  int status = 0;
  std::string commit;
  std::string etag;
};

remote_file describe(const std::string& url) {
  const scratch_file reply(fs::temp_directory_path() / "kvcache-headers");
  curl(url, reply.path(), "head\nsilent\nshow-error\n");
  remote_file file;
  std::map<std::string, std::string> headers;  // of every redirect, the last winning
  std::ifstream lines(reply.path());
  for (std::string line; std::getline(lines, line);) {
    std::string name;
    std::string value;
    std::istringstream(line) >> name >> value;
    if (name.starts_with("HTTP/")) file.status = std::stoi(value);
    if (value.starts_with("W/")) value.erase(0, 2);
    std::erase_if(value, [](unsigned char letter) { return std::isalnum(letter) == 0; });  // these become file names
    headers[lower_case(name)] = value;
  }
  file.commit = headers["x-repo-commit:"];
  file.etag = headers.contains("x-linked-etag:") ? headers["x-linked-etag:"] : headers["etag:"];
  return file;
}

}  // namespace

hub_model::hub_model(std::string name) : name_(std::move(name)) {
  std::string folder = "models--" + name_;
  if (const auto slash = folder.find('/'); slash != std::string::npos) folder.replace(slash, 1, "--");
  folder_ = fs::path(environment("HF_HUB_CACHE", hub_home() / "hub")) / folder;
}

bool hub_model::is_name(const std::string& text) {
  return pattern(R"(\A(\w[\w.-]*/)?\w[\w.-]*\z)").find(text).has_value();
}

std::string hub_model::cached_commit() const { return first_word_of(folder_ / "refs" / "main"); }

std::optional<fs::path> hub_model::fetch(const std::string& file) const {
  std::string commit = cached_commit();
  const auto in = [&](const char* part) { return folder_ / part / commit / file; };
  if (!commit.empty() && fs::exists(in("snapshots"))) return in("snapshots");
  if (is_offline() && commit.empty())
    throw std::runtime_error(name_ + " is not in the Hugging Face cache, and HF_HUB_OFFLINE is set");
  if (is_offline() || (!commit.empty() && fs::exists(in(".no_exist")))) return std::nullopt;

  // Once one file is cached, the others come from the same commit.
  const std::string url = environment("HF_ENDPOINT", "https://huggingface.co") + "/" + name_ + "/resolve/" +
                          (commit.empty() ? "main" : commit) + "/" + file;
  const remote_file remote = describe(url);
  if (remote.status == 404 && !commit.empty()) {
    fs::create_directories(in(".no_exist").parent_path());
    std::ofstream(in(".no_exist")).close();
    return std::nullopt;
  }
  if (remote.status != 200 || remote.commit.empty() || remote.etag.empty()) {
    throw std::runtime_error("'" + name_ + "' is no folder, and the hub does not serve it (HTTP " +
                             std::to_string(remote.status) + " for " + url + "); a gated model needs HF_TOKEN");
  }

  commit = remote.commit;
  const fs::path blob = folder_ / "blobs" / remote.etag;
  for (const fs::path& folder : {blob.parent_path(), in("snapshots").parent_path(), folder_ / "refs"})
    fs::create_directories(folder);
  if (!fs::exists(blob)) {
    std::cerr << "Downloading " << name_ << '/' << file << '\n';
    const scratch_file download(blob);
    curl(url, download.path(), "fail\nprogress-bar\nretry = 3\n");
    fs::rename(download.path(), blob);
  }
  const scratch_file link(in("snapshots"));
  fs::create_symlink(blob.lexically_relative(in("snapshots").parent_path()), link.path());
  fs::rename(link.path(), in("snapshots"));
  if (cached_commit() != commit) std::ofstream(folder_ / "refs" / "main") << commit;
  return in("snapshots");
}

}  // namespace llm
