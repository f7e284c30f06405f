#pragma once

#include <algorithm>
#include <filesystem>
#include <kvcache/core/model_shape.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "size/config_fields.hpp"

namespace size {

/// What a model's layers keep.
struct model_layers {
  std::vector<kvcache::layer_spec> layers;  ///< Only those that keep anything.
  bool is_latent = false;

  std::vector<kvcache::layer_spec> cross;  ///< Those that keep an encoder's keys and values.
  int encoder_tokens = 0;                  ///< If the config fixes them.

  std::vector<std::string> left_out;  ///< What the model keeps besides, each with the cause.
  std::vector<std::string> notes;     ///< What is taken on trust.

  [[nodiscard]] bool has_keys() const {
    return std::any_of(layers.begin(), layers.end(), [](const kvcache::layer_spec& one) { return one.kv_heads != 0; });
  }
};

/// Throws, with the field, where it cannot be sure of the keys and values.
[[nodiscard]] model_layers read_layers(const config_fields& config);

/// Calls `use` with the config at `path`, which may be its folder. What either throws gets the file's name.
void with_config(std::filesystem::path path, const auto& use) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) path /= "config.json";
  try {
    use(config_fields(path.string()));
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    throw std::runtime_error(cause.find(path.string()) != std::string::npos ? cause : path.string() + ": " + cause);
  }
}

}  // namespace size
