#include <CLI/CLI.hpp>
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <kvcache/core/version.hpp>
#include <kvcache/view/sizing.hpp>
#include <map>

#include "policies/storage_names.hpp"
#include "size/model_layers.hpp"
#include "size/quantities.hpp"

namespace size {
namespace {

struct question {
  std::uint64_t tokens;
  std::uint64_t batch;
  std::string storage;
  std::uint64_t memory;          // or 0
  std::uint64_t encoder_tokens;  // or 0
};

struct answer {
  std::uint64_t bytes_per_token = 0;
  std::uint64_t total_bytes = 0;
  std::uint64_t index_bytes = 0;
  std::uint64_t recurrent_bytes = 0;
  std::uint64_t convolution_bytes = 0;
  std::uint64_t cross_attention_bytes = 0;
  std::uint64_t all_bytes = 0;
  std::uint64_t rounded_bytes = 0;
  std::uint64_t bookkeeping_bytes = 0;
  std::optional<std::uint64_t> sequences_that_fit;
};

std::uint64_t bytes_of(kvcache::state_shape state) {
  return static_cast<std::uint64_t>(state.rows) * static_cast<std::uint64_t>(state.row_bytes);
}

template <class Storage>
answer size_in(const model_layers& model, const question& asked) {
  using kvcache::detail::add_product;
  answer one;  // of one sequence, at first
  for (const kvcache::layer_spec& layer : model.layers) {
    one.recurrent_bytes += bytes_of(layer.recurrent);
    one.convolution_bytes += bytes_of(layer.convolution);
  }
  const kvcache::model_shape shape{.layer_specs = model.layers};
  // A cache needs a layer with keys. Without one, the states are all there is.
  const bool is_paged = model.has_keys();
  std::uint64_t pool_bytes = one.recurrent_bytes + one.convolution_bytes;
  if (is_paged) {
    const kvcache::context_size own = kvcache::size_of_context<Storage>(shape, asked.tokens);
    one.bytes_per_token = own.bytes_per_token;
    one.total_bytes = own.bytes;
    one.index_bytes = own.index_bytes;
    pool_bytes = own.pool_bytes;
  }
  if (!model.cross.empty() && asked.encoder_tokens != 0) {
    const auto encoded = kvcache::size_of_context<Storage>({.layer_specs = model.cross}, asked.encoder_tokens);
    one.cross_attention_bytes = encoded.bytes;
    pool_bytes = add_product(pool_bytes, encoded.pool_bytes, 1);
  }

  answer sum = one;
  for (std::uint64_t* part :
       {&sum.total_bytes, &sum.index_bytes, &sum.recurrent_bytes, &sum.convolution_bytes, &sum.cross_attention_bytes}) {
    *part = add_product(0, *part, asked.batch);
    sum.all_bytes = add_product(sum.all_bytes, *part, 1);
  }
  sum.rounded_bytes = add_product(0, pool_bytes, asked.batch);
  if (is_paged) sum.bookkeeping_bytes = kvcache::bookkeeping_bytes<Storage>(shape, sum.rounded_bytes);
  if (asked.memory != 0 && pool_bytes != 0)
    sum.sequences_that_fit =
        (is_paged ? kvcache::pool_that_fits<Storage>(shape, asked.memory) : asked.memory) / pool_bytes;
  return sum;
}

answer size_in(const std::string& storage, const model_layers& model, const question& asked) {
  answer found;
  kvcache::for_each_format([&]<class Format>(std::string_view name, Format /*format*/) {
    if (name != storage) return;
    found =
        model.is_latent ? size_in<kvcache::latent<Format>>(model, asked) : size_in<kvcache::kv<Format>>(model, asked);
  });
  return found;
}

void print_json(const model_layers& model, const question& asked) {
  const answer found = size_in(asked.storage, model, asked);
  nlohmann::ordered_json line{{"tokens", asked.tokens},           {"batch", asked.batch},
                              {"storage", asked.storage},         {"bytes_per_token", found.bytes_per_token},
                              {"total_bytes", found.total_bytes}, {"rounded_bytes", found.rounded_bytes}};
  line["bookkeeping_bytes"] = found.bookkeeping_bytes;
  line.update({{"index_bytes", found.index_bytes},
               {"recurrent_bytes", found.recurrent_bytes},
               {"convolution_bytes", found.convolution_bytes},
               {"state_bytes", found.recurrent_bytes + found.convolution_bytes},
               {"cross_attention_bytes", found.cross_attention_bytes},
               {"all_bytes", found.all_bytes}});
  if (asked.encoder_tokens != 0) line["encoder_tokens"] = asked.encoder_tokens;
  if (asked.memory != 0) line["memory_bytes"] = asked.memory;
  if (found.sequences_that_fit) line["sequences_that_fit"] = *found.sequences_that_fit;
  line["left_out"] = model.left_out;
  line["notes"] = model.notes;
  std::cout << line << '\n';
}

std::string description_of(const kvcache::layer_spec& layer, bool is_latent) {
  std::ostringstream out;
  if (layer.index.width != 0) {
    out << "index entries of " << layer.index.width << " values";
    if (layer.index.tokens > 1) out << ", one for each " << layer.index.tokens << " tokens";
  } else if (layer.kv_heads != 0 && is_latent) {
    out << "a latent of " << layer.value_size << " + " << layer.head_size - layer.value_size << " values";
  } else if (layer.kv_heads != 0) {
    out << layer.kv_heads << (layer.kv_heads == 1 ? " KV head of " : " KV heads of ") << layer.head_size;
    if (layer.value_size != 0 && layer.value_size != layer.head_size) out << " (values of " << layer.value_size << ")";
  }
  if (layer.keeps.tokens() != 0)
    out << ", for the last " << with_commas(static_cast<std::uint64_t>(layer.keeps.tokens())) << " tokens";
  if (const std::uint64_t bytes = bytes_of(layer.recurrent) + bytes_of(layer.convolution); bytes != 0)
    out << (out.tellp() > 0 ? ", and " : "") << "a state of " << in_units(bytes);
  return out.str();
}

void describe(std::ostream& out, const model_layers& model, const question& asked) {
  std::map<std::string, int> alike;
  for (const kvcache::layer_spec& layer : model.layers) ++alike[description_of(layer, model.is_latent)];
  for (const kvcache::layer_spec& layer : model.cross)
    ++alike[description_of(layer, model.is_latent) + ", for an encoder's output"];
  for (const auto& [description, layers] : alike) out << layers << " layers with " << description << '\n';
  out << with_commas(asked.batch) << " x " << with_commas(asked.tokens) << " tokens";
  if (asked.encoder_tokens != 0) out << ", and " << with_commas(asked.encoder_tokens) << " of the encoder's,";
  out << " in " << asked.storage << "\n\n";
}

void print_table(const model_layers& model, const question& asked) {
  using std::setw;
  std::ostringstream out;  // so that an error leaves nothing printed
  describe(out, model, asked);
  const answer found = size_in(asked.storage, model, asked);
  const auto figure = [&](const char* name, std::uint64_t bytes, const char* remark = "") {
    out << std::left << setw(17) << name << std::right << bytes << " = " << in_units(bytes) << remark << '\n';
  };
  out << "bytes_per_token  " << found.bytes_per_token << '\n';
  figure("total_bytes", found.total_bytes, found.all_bytes != found.total_bytes ? ", of keys and values" : "");
  if (found.index_bytes != 0) figure("index", found.index_bytes);
  if (found.recurrent_bytes != 0) figure("recurrent", found.recurrent_bytes);
  if (found.convolution_bytes != 0) figure("convolution", found.convolution_bytes);
  if (found.cross_attention_bytes != 0) figure("cross_attention", found.cross_attention_bytes);
  if (found.all_bytes != found.total_bytes) figure("all_bytes", found.all_bytes);
  figure("rounded_bytes", found.rounded_bytes, ", in whole blocks");
  figure("bookkeeping", found.bookkeeping_bytes, ", besides");
  out << "\nstorage " << setw(16) << "bytes a token" << setw(22) << "all" << setw(22) << "in whole blocks"
      << (found.sequences_that_fit ? "   sequences in " + in_units(asked.memory) : "") << '\n';
  for (const std::string& storage : policies::storage_names) {
    const answer row = size_in(storage, model, asked);
    out << std::left << setw(8) << storage << std::right << setw(16) << with_commas(row.bytes_per_token) << setw(22)
        << in_units(row.all_bytes) << setw(22) << in_units(row.rounded_bytes)
        << (row.sequences_that_fit ? "   " + with_commas(*row.sequences_that_fit) : "") << '\n';
  }
  for (const std::string& part : model.left_out) out << "\nLeft out: " << part << ".\n";
  for (const std::string& note : model.notes) out << '\n' << note << '\n';
  std::cout << out.str();
}

/// Finds the length of the encoder's output, if the question does not give it.
void settle_encoder(model_layers& model, question& asked) {
  if (model.cross.empty() && asked.encoder_tokens != 0)
    throw std::runtime_error("--encoder-tokens is given, but the model has no cross-attention");
  if (model.cross.empty() || asked.encoder_tokens != 0) return;
  asked.encoder_tokens = static_cast<std::uint64_t>(model.encoder_tokens);
  if (asked.encoder_tokens != 0) return;
  asked.encoder_tokens = asked.tokens;
  model.notes.emplace_back("Cross-attention is sized for an input as long as --tokens: --encoder-tokens sets another.");
}

void run(const std::string& path, question asked, bool as_json) {
  kvcache::detail::require_between("--tokens", asked.tokens, 1, kvcache::detail::longest_sequence);
  kvcache::detail::require_between("--encoder-tokens", asked.encoder_tokens, 0, kvcache::detail::longest_sequence);
  with_config(path, [&](const config_fields& config) {
    model_layers model = read_layers(config);
    settle_encoder(model, asked);
    if (const auto* limit =
            config.find(config.all().contains("n_positions") ? "n_positions" : "max_position_embeddings");
        limit != nullptr && limit->is_number_unsigned() && limit->get<std::uint64_t>() < asked.tokens) {
      model.notes.push_back("The config's own limit is " + with_commas(limit->get<std::uint64_t>()) + " tokens.");
    }
    as_json ? print_json(model, asked) : print_table(model, asked);
  });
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
    std::string encoder_tokens;
    bool as_json = false;
    app.option_defaults()->always_capture_default();
    app.set_version_flag("--version", std::string(kvcache::version));
    app.add_option("CONFIG_OR_FOLDER", path, "A config.json, or a folder with one")->required();
    app.add_option("--tokens", tokens, "In each sequence: 128k is 128,000, and 128K is 131,072")
        ->type_name("N")
        ->required();
    app.add_option("--encoder-tokens", encoder_tokens,
                   "For cross-attention: the length of each sequence's encoded input")
        ->type_name("N");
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
               app.count("--memory") > 0 ? size::read_bytes(memory, "--memory") : 0,
               app.count("--encoder-tokens") > 0 ? size::read_count(encoder_tokens, "--encoder-tokens") : 0},
              as_json);
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
