#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <kvcache/core/version.hpp>
#include <kvcache/view/sizing.hpp>
#include <map>

#include "policies/storage_names.hpp"
#include "size/attention_layers.hpp"
#include "size/quantities.hpp"

namespace size {
namespace {

struct question {
  std::uint64_t tokens;
  std::uint64_t batch;
  std::string storage;
  std::uint64_t memory;  // or 0
};

struct answer {
  std::uint64_t bytes_per_token = 0;
  std::uint64_t total_bytes = 0;
  std::uint64_t rounded_bytes = 0;
  std::uint64_t bookkeeping_bytes = 0;
  std::optional<std::uint64_t> sequences_that_fit;
};

template <class Storage>
answer size_in(const attention_layers& model, const question& asked) {
  using kvcache::detail::add_product;
  answer sum;
  std::vector<std::uint64_t> pool_bytes;  // of one sequence, for each shape
  for (const kvcache::model_shape& shape : model.shapes) {
    const kvcache::context_size one = kvcache::size_of_context<Storage>(shape, asked.tokens);
    pool_bytes.push_back(one.pool_bytes);
    sum.bytes_per_token += one.bytes_per_token;
    sum.total_bytes = add_product(sum.total_bytes, one.bytes, asked.batch);
    sum.rounded_bytes = add_product(sum.rounded_bytes, one.pool_bytes, asked.batch);
  }
  if (sum.rounded_bytes == 0) return sum;

  // Each shape has a cache of its own, and a share of the memory in proportion to its blocks.
  for (std::size_t index = 0; index < pool_bytes.size(); ++index) {
    const kvcache::model_shape& shape = model.shapes[index];
    sum.bookkeeping_bytes += kvcache::bookkeeping_bytes<Storage>(shape, pool_bytes[index] * asked.batch);
    if (asked.memory == 0) continue;
    const double share = static_cast<double>(pool_bytes[index] * asked.batch) / static_cast<double>(sum.rounded_bytes);
    const auto memory = static_cast<std::uint64_t>(std::min(share * static_cast<double>(asked.memory), 0x1p63));
    sum.sequences_that_fit = std::min(sum.sequences_that_fit.value_or(UINT64_MAX),
                                      kvcache::pool_that_fits<Storage>(shape, memory) / pool_bytes[index]);
  }
  return sum;
}

answer size_in(const std::string& storage, const attention_layers& model, const question& asked) {
  answer found;
  kvcache::for_each_format([&]<class Format>(std::string_view name, Format /*format*/) {
    if (name != storage) return;
    found =
        model.is_latent ? size_in<kvcache::latent<Format>>(model, asked) : size_in<kvcache::kv<Format>>(model, asked);
  });
  return found;
}

void print_json(const attention_layers& model, const question& asked) {
  const answer found = size_in(asked.storage, model, asked);
  nlohmann::ordered_json line{{"tokens", asked.tokens},           {"batch", asked.batch},
                              {"storage", asked.storage},         {"bytes_per_token", found.bytes_per_token},
                              {"total_bytes", found.total_bytes}, {"rounded_bytes", found.rounded_bytes}};
  line["bookkeeping_bytes"] = found.bookkeeping_bytes;
  if (asked.memory != 0) line["memory_bytes"] = asked.memory;
  if (found.sequences_that_fit) line["sequences_that_fit"] = *found.sequences_that_fit;
  line["notes"] = model.notes;
  std::cout << line << '\n';
}

void describe(std::ostream& out, const kvcache::model_shape& shape, bool is_latent) {
  out << shape.layers << " layers with ";
  if (is_latent) {
    out << "a latent of " << shape.value_size << " + " << shape.head_size - shape.value_size << " values";
  } else {
    out << shape.kv_heads << (shape.kv_heads == 1 ? " KV head of " : " KV heads of ") << shape.head_size;
    if (shape.value_size != 0 && shape.value_size != shape.head_size) out << " (values of " << shape.value_size << ")";
  }
  std::map<int, int> windows;
  for (const int window : shape.windows) ++windows[window];
  for (const auto& [window, layers] : windows) {
    if (window != 0)
      out << "; " << layers << " keep the last " << with_commas(static_cast<std::uint64_t>(window)) << " tokens";
  }
  out << '\n';
}

void print_table(const attention_layers& model, const question& asked) {
  using std::setw;
  std::ostringstream out;  // so that an error leaves nothing printed
  for (const kvcache::model_shape& shape : model.shapes) describe(out, shape, model.is_latent);
  const answer found = size_in(asked.storage, model, asked);
  out << with_commas(asked.batch) << " x " << with_commas(asked.tokens) << " tokens in " << asked.storage << "\n\n"
      << "bytes_per_token  " << found.bytes_per_token << '\n'
      << "total_bytes      " << found.total_bytes << " = " << in_units(found.total_bytes) << '\n'
      << "rounded_bytes    " << found.rounded_bytes << " = " << in_units(found.rounded_bytes) << ", in whole blocks\n"
      << "bookkeeping      " << found.bookkeeping_bytes << " = " << in_units(found.bookkeeping_bytes) << ", besides\n\n"
      << "storage " << setw(16) << "bytes a token" << setw(22) << "total" << setw(22) << "in whole blocks"
      << (found.sequences_that_fit ? "   sequences in " + in_units(asked.memory) : "") << '\n';
  for (const std::string& storage : policies::storage_names) {
    const answer row = size_in(storage, model, asked);
    out << std::left << setw(8) << storage << std::right << setw(16) << with_commas(row.bytes_per_token) << setw(22)
        << in_units(row.total_bytes) << setw(22) << in_units(row.rounded_bytes)
        << (row.sequences_that_fit ? "   " + with_commas(*row.sequences_that_fit) : "") << '\n';
  }
  for (const std::string& note : model.notes) out << '\n' << note << '\n';
  std::cout << out.str();
}

void run(std::filesystem::path path, const question& asked, bool as_json) {
  kvcache::detail::require_between("--tokens", asked.tokens, 1, kvcache::detail::longest_sequence);
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) path /= "config.json";
  try {
    const config_fields config(path.string());
    attention_layers model = read_layers(config);
    if (const auto* limit =
            config.find(config.all().contains("n_positions") ? "n_positions" : "max_position_embeddings");
        limit != nullptr && limit->is_number_unsigned() && limit->get<std::uint64_t>() < asked.tokens) {
      model.notes.push_back("The config's own limit is " + with_commas(limit->get<std::uint64_t>()) + " tokens.");
    }
    as_json ? print_json(model, asked) : print_table(model, asked);
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    throw std::runtime_error(cause.find(path.string()) != std::string::npos ? cause : path.string() + ": " + cause);
  }
}

/// Last first, as CLI11 wants them. `--memory 80 GiB` needs no quotes.
std::vector<std::string> words_of(std::span<char*> arguments) {
  std::vector<std::string> words;
  for (const std::string word : arguments.subspan(1)) {
    const bool is_unit =
        !word.empty() && word.size() <= 3 && word.find_first_not_of("kmgtKMGTibIB") == std::string::npos;
    if (is_unit && words.size() >= 2 && words[1] == "--memory" &&
        words[0].find_first_not_of("0123456789.,") == std::string::npos) {
      words[0] += word;
    } else {
      words.insert(words.begin(), word);
    }
  }
  return words;
}

}  // namespace
}  // namespace size

int main(int argc, char** argv) {
  CLI::App app("Tells how much memory a model's KV cache needs, from its Hugging Face config.json.", "kvcache-size");
  try {
    std::string path;
    std::string tokens;
    std::string batch = "1";
    std::string storage = "f16";
    std::string memory;
    bool as_json = false;
    app.option_defaults()->always_capture_default();
    app.set_version_flag("--version", std::string(kvcache::version));
    app.add_option("CONFIG_OR_FOLDER", path, "A config.json, or a folder with one")->required();
    app.add_option("--tokens", tokens, "In each sequence: 128k is 128,000, and 128K is 131,072")
        ->type_name("N")
        ->required();
    app.add_option("--batch", batch, "Sequences at once")->type_name("N");
    app.add_option("--storage", storage, "The format of keys and values")
        ->transform(CLI::IsMember(policies::storage_names))
        ->transform(kvcache::canonical_format_name);
    app.add_option("--memory", memory,
                   "Tell how many sequences fit in this, such as 80GB or 80GiB, without the weights")
        ->type_name("BYTES");
    app.add_flag("--json", as_json, "Print one line of JSON");
    app.parse(size::words_of({argv, static_cast<std::size_t>(argc)}));
    size::run(path,
              {size::read_count(tokens, "--tokens"), size::read_count(batch, "--batch"), storage,
               app.count("--memory") > 0 ? size::read_bytes(memory, "--memory") : 0},
              as_json);
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
