#include "llm/model_files.hpp"

#include <algorithm>
#include <utility>

#include "files/text_file.hpp"

namespace llm {

namespace fs = std::filesystem;

model_files::model_files(std::string name_or_folder) : name_(std::move(name_or_folder)) {
  if (fs::is_directory(name_)) return;
  if (fs::exists(name_))
    throw std::runtime_error("'" + name_ + "' is a file: give the folder with config.json and the safetensors weights");
  if (!hub_model::is_name(name_)) throw std::runtime_error("the model folder '" + name_ + "' does not exist");
  hub_.emplace(name_);
}

bool model_files::is_plain_name(const std::string& file) {
  const auto is_special = [](unsigned char letter) {
    return letter < ' ' || letter == 0x7F || letter == '/' || letter == '\\';
  };
  return !file.empty() && file != "." && file != ".." && std::none_of(file.begin(), file.end(), is_special);
}

std::optional<fs::path> model_files::find(const std::string& file) const {
  if (hub_) return hub_->fetch(file, false);
  const fs::path local = fs::path(name_) / file;
  return fs::is_regular_file(local) ? std::optional(local) : std::nullopt;
}

fs::path model_files::path(const std::string& file) const {
  if (auto found = hub_ ? hub_->fetch(file, true) : find(file)) return *found;
  throw std::runtime_error("the model '" + name_ + "' has no " + file);
}

nlohmann::json model_files::parse(const fs::path& file) {
  nlohmann::json json = nlohmann::json::parse(files::read_whole_text(file.string(), 256));
  if (!json.is_object()) throw std::runtime_error("must hold a JSON object");
  return json;
}

std::string model_files::plain_message(const std::exception& error) {
  const std::string message = error.what();
  return message.starts_with("[json.") ? message.substr(message.find("] ") + 2) : message;
}

}  // namespace llm
