#include "llm/chat_template.hpp"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "files/text_file.hpp"
#include "llm/tokenizer_config.hpp"

namespace llm {
namespace {

using nlohmann::json;

/// Older models have their template in tokenizer_config.json, alone or in a list by name.
std::optional<std::string> template_in(const json& config) {
  const auto found = field<json>(config, "chat_template", json());
  if (found.is_null()) return std::nullopt;
  if (found.is_object()) return field<std::string>(found, "default");
  if (!found.is_array()) return field<std::string>(config, "chat_template");
  for (const json& named : found) {
    if (field<std::string>(named, "name") == "default") return field<std::string>(named, "template");
  }
  throw std::runtime_error("no chat template is named default");
}

std::string find_template(const model_files& model) {
  const std::string config = "tokenizer_config.json";
  const bool has_config = model.find(config).has_value();
  if (has_config &&
      model.read_json(config, [](const json& file) { return field<bool>(file, "sanitize_control_tokens", false); }))
    throw std::runtime_error("sanitize_control_tokens is not supported");
  for (const char* name : {"additional_chat_templates/default.jinja", "chat_template.jinja"}) {
    if (const auto file = model.find(name)) return files::read_whole_text(file->string(), 16);
  }
  if (const auto source = has_config ? model.read_json(config, template_in) : std::nullopt) return *source;
  throw std::runtime_error("it has none");
}

/// Runs render_chat.py. No shell is involved, and `-I` keeps Python from importing files of the working folder.
json render(const std::string& request) {
  using file = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;
  const file input(std::tmpfile(), std::fclose);
  const file output(std::tmpfile(), std::fclose);
  if (!input || !output || std::fputs(request.c_str(), input.get()) < 0 || std::fseek(input.get(), 0, SEEK_SET) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write a temporary file");

  std::array<std::string, 3> words{KVCACHE_JINJA_PYTHON, "-I", KVCACHE_RENDER_CHAT};
  const std::array<char*, 4> arguments{words[0].data(), words[1].data(), words[2].data(), nullptr};
  posix_spawn_file_actions_t streams;
  ::posix_spawn_file_actions_init(&streams);
  ::posix_spawn_file_actions_adddup2(&streams, ::fileno(input.get()), STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&streams, ::fileno(output.get()), STDOUT_FILENO);
  pid_t python = 0;
  const int error = ::posix_spawn(&python, arguments[0], &streams, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&streams);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot run " + words[0]);

  int status = 0;
  ::waitpid(python, &status, 0);
  if (WIFSIGNALED(status)) throw std::runtime_error("it ran past its limit of processor time");
  if (status != 0 || std::fseek(output.get(), 0, SEEK_SET) != 0) throw std::runtime_error(words[2] + " failed");
  return json::parse(output.get());
}

}  // namespace

std::vector<std::string> apply_chat_template(const model_files& files, const std::optional<std::string>& system,
                                             const std::vector<std::string>& prompts) {
  json request{{"tokens", json::object()}, {"system", system ? json(*system) : json()}, {"prompts", prompts}};
  for (const auto& [name, token] : tokenizer_config(files).named_tokens)
    request["tokens"][name] = token ? json(*token) : json();
  try {
    request["template"] = find_template(files);
    const json reply = render(request.dump());
    if (reply.contains("error")) throw std::runtime_error(reply["error"].get<std::string>());
    return reply.at("prompts");
  } catch (const json::type_error& error) {
    throw std::runtime_error("a prompt is not UTF-8 text: " + model_files::plain_message(error));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot apply the chat template of '" + files.name() + "': " + error.what() +
                             "; pass --raw, with the prompt as the model expects it");
  }
}

}  // namespace llm
