#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace llm {

/// A model on the Hugging Face hub, read through the cache that Hugging Face's own tools use. It
/// honours HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN and HF_HUB_OFFLINE, and downloads with curl.
class hub_model {
 public:
  explicit hub_model(std::string name);

  /// Whether `text` has the form of a model's name: `owner/model` or `model`.
  [[nodiscard]] static bool is_name(const std::string& text);

  /// The cached file, downloaded first if need be. Empty if the model has no such file.
  [[nodiscard]] std::optional<std::filesystem::path> fetch(const std::string& file) const;

 private:
  [[nodiscard]] std::string cached_commit() const;

  std::string name_;
  std::filesystem::path folder_;
};

}  // namespace llm
