#include "llm/hub.hpp"

#include <unistd.h>

#include <cctype>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <utility>

#include "llm/http.hpp"
#include "llm/hub_settings.hpp"
#include "llm/pattern.hpp"

namespace llm {
namespace {

namespace fs = std::filesystem;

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

/// A header's value as a file name.
std::string name_in(const http_reply& reply, const std::string& header) {
  const auto found = reply.headers.find(header);
  std::string value = found != reply.headers.end() ? found->second : "";
  if (value.starts_with("W/")) value.erase(0, 2);
  std::erase_if(value, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  return value;
}

}  // namespace

hub_model::hub_model(std::string name)
    : name_(std::move(name)), folder_(hub_settings::cache_folder() / ("models--" + replace_all(name_, "/", "--"))) {}

bool hub_model::is_name(const std::string& text) {
  return pattern(R"(\A(?!.*(--|\.\.))(\w[\w.-]*/)?\w[\w.-]*\z)").find(text).has_value();
}

std::string hub_model::cached_commit() const {
  std::string commit;
  std::ifstream(folder_ / "refs" / "main") >> commit;
  return commit;
}

/// Once one file is cached, the others come from the same commit.
std::string hub_model::url_of(const std::string& file) const {
  const std::string commit = cached_commit();
  return hub_settings::endpoint() + "/" +
         url_escaped(fs::path(name_) / "resolve" / (commit.empty() ? "main" : commit) / file);
}

std::optional<hub_model::version> hub_model::describe(const std::string& file) const {
  const std::string url = url_of(file);
  const http_reply reply = http_head({url, hub_settings::token(), hub_settings::etag_timeout_seconds()});
  if (reply.status == 404 && !cached_commit().empty()) return std::nullopt;
  version found{name_in(reply, "x-repo-commit"),
                name_in(reply, reply.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag")};
  if (reply.status != 200 || found.commit.empty() || found.etag.empty()) {
    throw http_error("'" + name_ + "' is no folder, and the hub does not serve it (HTTP " +
                     std::to_string(reply.status) + " for " + url + "); a gated model needs HF_TOKEN");
  }
  return found;
}

fs::path hub_model::download(const std::string& file, const version& wanted) const {
  const fs::path blob = folder_ / "blobs" / wanted.etag;
  fs::path snapshot = folder_ / "snapshots" / wanted.commit / file;
  for (const fs::path& folder : {blob.parent_path(), snapshot.parent_path(), folder_ / "refs"})
    fs::create_directories(folder);
  if (!fs::exists(blob)) {
    std::cerr << "Downloading " << name_ << '/' << file << '\n';
    const scratch_file part(blob);
    http_download({url_of(file), hub_settings::token(), hub_settings::download_timeout_seconds()}, part.path());
    fs::rename(part.path(), blob);
  }
  const scratch_file link(snapshot);
  fs::create_symlink(blob.lexically_relative(snapshot.parent_path()), link.path());
  fs::rename(link.path(), snapshot);
  if (cached_commit() != wanted.commit) std::ofstream(folder_ / "refs" / "main") << wanted.commit;
  return snapshot;
}

std::optional<fs::path> hub_model::fetch(const std::string& file, bool is_required) const {
  const std::string commit = cached_commit();
  fs::path cached = folder_ / "snapshots" / commit / file;
  const fs::path absent = folder_ / ".no_exist" / commit / file;
  if (commit.empty()) {
    if (hub_settings::is_offline())
      throw std::runtime_error(name_ + " is not in the Hugging Face cache, and HF_HUB_OFFLINE is set");
  } else if (fs::exists(cached)) {
    return cached;
  } else if (fs::exists(absent) || hub_settings::is_offline()) {
    return std::nullopt;
  }

  std::optional<version> found;
  try {
    found = describe(file);
  } catch (const http_error& error) {
    if (is_required || commit.empty()) throw;
    std::cerr << "warning: going on without " << file << ", which is not cached: " << error.what() << '\n';
    return std::nullopt;
  }
  if (found) return download(file, *found);
  std::error_code read_only;
  fs::create_directories(absent.parent_path(), read_only);
  std::ofstream(absent).close();
  return std::nullopt;
}

}  // namespace llm
