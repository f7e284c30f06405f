#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "llm/matrix.hpp"
#include "llm/model_files.hpp"

namespace llm {

/// A model's weights, mapped into memory from one safetensors file or from shards.
class safetensors {
 public:
  explicit safetensors(const model_files& files);

  [[nodiscard]] bool contains(const std::string& name) const { return tensors_.contains(name); }

  /// The bytes of each file.
  [[nodiscard]] std::span<const std::span<const std::byte>> files() const { return files_; }

  /// Both throw unless the tensor has this shape and a floating-point type.
  [[nodiscard]] matrix get_matrix(const std::string& name, std::size_t rows, std::size_t columns) const;
  [[nodiscard]] std::vector<float> get_vector(const std::string& name, std::size_t size) const;

 private:
  struct tensor {
    std::string type;
    std::vector<std::size_t> shape;
    std::span<const std::byte> bytes;
  };

  void add_file(const std::filesystem::path& path);
  [[nodiscard]] matrix get(const std::string& name, const std::vector<std::size_t>& shape) const;

  std::vector<std::shared_ptr<void>> mappings_;
  std::vector<std::span<const std::byte>> files_;
  std::map<std::string, tensor> tensors_;
};

}  // namespace llm
