#include "llm/chat_template.hpp"

#include <fstream>
#include <sstream>

#include "llm/pattern.hpp"

namespace llm {
namespace {

std::string read_source(const model_files& files) {
  if (files.find("tokenizer_config.json")) {
    const std::string source = files.read_json("tokenizer_config.json", [](const nlohmann::json& config) {
      return field<std::string>(config, "chat_template", "");
    });
    if (!source.empty()) return source;
  }
  std::ostringstream source;
  if (const auto file = files.find("chat_template.jinja")) source << std::ifstream(*file).rdbuf();
  return source.str();
}

}  // namespace

chat_template::chat_template(const model_files& files) {
  const std::string source = replace_all(read_source(files), "\\n", "\n");
  const auto uses = [&](const char* marker) { return source.find(marker) != std::string::npos; };
  if (uses("<|im_start|>")) {
    format_ = {.start = "", .before_role = "<|im_start|>", .after_role = "\n", .after_text = "<|im_end|>\n"};
    default_system_ = pattern(R"(<\|im_start\|>system\n\K[^'"{<]+(?=<\|im_end\|>))").find(source);
  } else if (uses("<|start_header_id|>")) {
    format_ = {.start = "<|begin_of_text|>",
               .before_role = "<|start_header_id|>",
               .after_role = "<|end_header_id|>\n\n",
               .after_text = "<|eot_id|>"};
  } else if (uses("<|user|>\n") && uses("eos_token")) {
    format_ = {.start = "", .before_role = "<|", .after_role = "|>\n", .after_text = "</s>\n"};
  } else {
    throw std::runtime_error("the model '" + files.name() + "' has " +
                             (source.empty() ? "no chat template" : "a chat template of an unknown format") +
                             ": pass --raw, with the prompt as the model expects it");
  }
}

std::string chat_template::apply(const std::optional<std::string>& system, const std::string& user) const {
  const auto header = [&](const std::string& role) { return format_.before_role + role + format_.after_role; };
  std::string text = format_.start;
  if (const auto& instructions = system ? system : default_system_)
    text += header("system") + *instructions + format_.after_text;
  return text + header("user") + user + format_.after_text + header("assistant");
}

}  // namespace llm
