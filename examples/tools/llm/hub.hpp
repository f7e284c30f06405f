#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace llm {

/// A model on the Hugging Face hub, read through the cache that Hugging Face's own tools use.
class hub_model {
 public:
  explicit hub_model(std::string name);

  /// Whether `text` has the form of a model's name: `owner/model` or `model`.
  [[nodiscard]] static bool is_name(const std::string& text);

  /// The cached file, downloaded first if need be. Empty if the model has no such file. As in Transformers, a
  /// cached model goes without a file that is not required while the hub is out of reach.
  [[nodiscard]] std::optional<std::filesystem::path> fetch(const std::string& file, bool is_required) const;

 private:
  struct version {
    std::string commit;
    std::string etag;
  };

  [[nodiscard]] std::string cached_commit() const;
  [[nodiscard]] std::string url_of(const std::string& file) const;
  /// Empty if the hub has no such file.
  [[nodiscard]] std::optional<version> describe(const std::string& file) const;
  [[nodiscard]] std::filesystem::path download(const std::string& file, const version& wanted) const;

  std::string name_;
  std::filesystem::path folder_;
};

}  // namespace llm
