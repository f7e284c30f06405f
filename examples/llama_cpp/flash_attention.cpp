#include "flash_attention.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <kvcache/interop/ggml.hpp>
#include <kvcache/kvcache.hpp>
#include <numeric>
#include <span>

namespace plugin {
namespace {

/// The operation's inputs. ggml lists dimensions from the innermost. A *stream* is a sequence, or a mix of sequences
/// that the mask keeps apart.
struct operands {
  const ggml_tensor* queries;  ///< [channel, token, head, stream]
  const ggml_tensor* keys;     ///< [channel, cell, KV head, stream]
  const ggml_tensor* values;   ///< Likewise.
  const ggml_tensor* mask;     ///< [key, token, head or 1, stream or fewer], or null
  const ggml_tensor* sinks;    ///< [head], or null
  const ggml_tensor* cells;    ///< [key, stream]: each stream's cells in a unified cache, or null
  float scale;
  float max_bias;  ///< Of ALiBi.
  float soft_cap;
  int max_seen_keys;  ///< By any query, or 0 if that is unknown.

  explicit operands(const ggml_tensor& op)
      : queries(op.src[0]),
        keys(op.src[1]),
        values(op.src[2]),
        mask(op.src[3]),
        sinks(op.src[4]),
        cells(op.src[5]),
        scale(std::bit_cast<float>(op.op_params[0])),
        max_bias(std::bit_cast<float>(op.op_params[1])),
        soft_cap(std::bit_cast<float>(op.op_params[2])),
        max_seen_keys(op.op_params[4]) {}

  [[nodiscard]] int tokens() const { return static_cast<int>(queries->ne[1]); }
  [[nodiscard]] int heads() const { return static_cast<int>(queries->ne[2]); }
  [[nodiscard]] int streams() const { return static_cast<int>(queries->ne[3]); }
  [[nodiscard]] int length() const { return static_cast<int>(cells != nullptr ? cells->ne[0] : keys->ne[1]); }
  [[nodiscard]] int stream_cells() const { return static_cast<int>(keys->nb[3] / keys->nb[1]); }

  /// Whether each stream follows the last in every tensor, as in llama.cpp, so that they make one batch.
  [[nodiscard]] bool are_streams_adjacent() const {
    const auto follows = [](const ggml_tensor* tensor, int rows) {
      return tensor->nb[3] == tensor->nb[1] * static_cast<std::size_t>(rows);
    };
    return follows(queries, tokens()) && (mask == nullptr || (mask->ne[3] == streams() && follows(mask, tokens()))) &&
           (cells != nullptr || (follows(keys, stream_cells()) && follows(values, stream_cells()) &&
                                 std::int64_t{stream_cells()} * streams() <= INT32_MAX));
  }
};

template <class T>
std::int64_t stride(const ggml_tensor* tensor, int dimension) {
  return static_cast<std::int64_t>(tensor->nb[dimension] / sizeof(T));
}

/// From the start of a stream to the tensor's end.
template <class T>
std::span<T> elements(const ggml_tensor* tensor, std::int64_t stream = 0) {
  std::int64_t size = 1;
  for (int dimension = 0; dimension < GGML_MAX_DIMS; ++dimension)
    size += (tensor->ne[dimension] - 1) * stride<T>(tensor, dimension);
  const std::span all(static_cast<T*>(tensor->data), static_cast<std::size_t>(size));
  return all.subspan(static_cast<std::size_t>(stream % tensor->ne[3] * stride<T>(tensor, 3)));
}

template <class T>
kvcache::input_tensor tokens_of(const ggml_tensor* tensor, int stream) {
  return {elements<const T>(tensor, stream), {.token = stride<T>(tensor, 1), .head = stride<T>(tensor, 2)}};
}

template <class Format>
kvcache::plane_view<Format> plane_of(const ggml_tensor* tensor, int stream) {
  using code = typename kvcache::plane_view<Format>::code;
  const std::int64_t cell = stride<code>(tensor, 1);
  return {.codes = static_cast<code*>(tensor->data) + stream % tensor->ne[3] * stride<code>(tensor, 3),
          .width = static_cast<int>(tensor->ne[0]),
          .strides = {.block = cell, .head = stride<code>(tensor, 2), .token = cell}};
}

/// Calls `use` with the format of a type. False if there is none.
bool with_format(ggml_type type, const auto& use) {
  if (type == GGML_TYPE_F16) return use(kvcache::f16{});
  if (type == GGML_TYPE_Q8_0) return use(kvcache::q8_0{});
  if (type == GGML_TYPE_Q4_0) return use(kvcache::q4_0{});
  return false;
}

bool with_formats(const operands& op, const auto& use) {
  if (op.keys->type == GGML_TYPE_BF16 && op.values->type == GGML_TYPE_BF16)
    return use(kvcache::bf16{}, kvcache::bf16{});
  return with_format(op.keys->type, [&](auto keys) {
    return with_format(op.values->type, [&](auto values) { return use(keys, values); });
  });
}

/// As in the ALiBi paper, where `max_bias` is 8. Heads beyond a power of two take every other slope of the next.
void list_slopes(float max_bias, unsigned heads, std::vector<float>& slopes) {
  const unsigned whole = std::bit_floor(heads);
  slopes.resize(max_bias > 0 ? heads : 0);
  for (unsigned head = 0; head < slopes.size(); ++head) {
    const float steps = head < whole ? static_cast<float>(head + 1) : static_cast<float>(head - whole) + 0.5F;
    slopes[head] = std::exp2(-max_bias * steps / static_cast<float>(whole));
  }
}

/// Without a list, each stream has its own run of cells.
void list_cells(const operands& op, int streams, std::vector<std::int32_t>& cells) {
  cells.resize(static_cast<std::size_t>(streams) * static_cast<std::size_t>(op.length()));
  for (int stream = 0; stream < streams; ++stream) {
    const auto first = cells.begin() + std::ptrdiff_t{stream} * op.length();
    std::iota(first, first + op.length(), stream * op.stream_cells());
  }
}

/// The tokens of a row share the work on every key that any of them sees, so a stream that mixes sequences is cut into
/// a row for each: a token that does not see the last key of the row's first token starts another. Any cut is correct.
void add_rows(const operands& op, int stream, kvcache::batch_row row, std::vector<kvcache::batch_row>& rows) {
  constexpr ggml_fp16_t minus_infinity = 0xFC00;
  const auto sees = [&](int token, int key) {
    if (op.mask == nullptr || op.tokens() == 1) return true;
    const auto* const mask = static_cast<const ggml_fp16_t*>(op.mask->data);
    return mask[stream % op.mask->ne[3] * stride<ggml_fp16_t>(op.mask, 3) + token * stride<ggml_fp16_t>(op.mask, 1) +
                key] != minus_infinity;
  };
  for (int token = 0; token < op.tokens(); token += row.tokens, row.first_token += row.tokens) {
    int last_key = op.length() - 1;
    while (last_key > 0 && !sees(token, last_key)) --last_key;
    row.tokens = 1;
    while (token + row.tokens < op.tokens() && sees(token + row.tokens, last_key)) ++row.tokens;
    rows.push_back(row);
  }
}

}  // namespace

bool flash_attention::serves(const ggml_tensor& op) noexcept {
  if (op.op != GGML_OP_FLASH_ATTN_EXT) return false;
  // Parameter 3 is a precision, which float sums satisfy. A later ggml may add something that we would ignore.
  if (std::ranges::any_of(std::span(op.op_params).subspan(5), [](std::int32_t value) { return value != 0; }) ||
      std::ranges::any_of(std::span(op.src).subspan(6), [](const ggml_tensor* source) { return source != nullptr; }))
    return false;
  const operands in(op);
  // ggml skips hidden keys one by one, which beats skipping tiles where an indexer leaves only a scattered few.
  if (in.max_seen_keys > 0 && in.max_seen_keys < in.length() / 4) return false;
  return in.queries->type == GGML_TYPE_F32 && op.type == GGML_TYPE_F32 && in.scale != 0 && in.length() > 0 &&
         in.keys->nb[1] != 0 && in.keys->ne[2] == in.values->ne[2] &&
         in.keys->ne[3] == (in.cells != nullptr ? 1 : in.streams()) &&
         (in.mask == nullptr ||
          (in.mask->type == GGML_TYPE_F16 && (in.mask->ne[2] == 1 || in.mask->ne[2] == in.heads()))) &&
         with_formats(in, [](auto, auto) { return true; });
}

void flash_attention::compute(kvcache::cpu_context& cpu, const ggml_tensor& op) {
  const operands in(op);
  const int streams = in.are_streams_adjacent() ? in.streams() : 1;  // in each call of `attend`
  list_slopes(in.max_bias, static_cast<unsigned>(in.heads()), slopes_);
  if (in.cells == nullptr) list_cells(in, streams, cells_);
  const int cell_count =
      static_cast<int>(in.keys->ne[1]) + (in.cells == nullptr ? (streams - 1) * in.stream_cells() : 0);

  for (int first = 0; first < in.streams(); first += streams) {
    rows_.clear();
    for (int stream = 0; stream < streams; ++stream) {
      add_rows(in, first + stream,
               {.table_row = in.cells != nullptr ? first + stream : stream,
                .first_token = stream * in.tokens(),
                .length = in.length()},
               rows_);
    }
    // The mask holds the causal rule and any window, since a cell's place says nothing of its position.
    kvcache::attend_options options{
        .scale = in.scale, .soft_cap = in.soft_cap, .alibi_slopes = slopes_, .is_causal = false};
    if (in.sinks != nullptr) options.sink_logits = elements<const float>(in.sinks);
    if (in.mask != nullptr) {
      options.mask = {.values = tokens_of<kvcache::half>(in.mask, first),
                      .keys = static_cast<int>(in.mask->ne[0]),
                      .heads = static_cast<int>(in.mask->ne[2]),
                      .holds_distances = !slopes_.empty()};
    }
    with_formats(in, [&]<class Keys, class Values>(Keys, Values) {
      const kvcache::layer_view<kvcache::kv<Keys, Values>, kvcache::cell_table_view> layer{
          .first = plane_of<Keys>(in.keys, first),
          .second = plane_of<Values>(in.values, first),
          .table = {in.cells != nullptr ? elements<const std::int32_t>(in.cells) : cells_, in.length()},
          .blocks = cell_count,
          .block_size = 1,
          .query_heads = in.heads(),
          .kv_heads = static_cast<int>(in.keys->ne[2])};
      kvcache::attend(cpu, layer, {.rows = rows_}, tokens_of<float>(in.queries, first), elements<float>(&op, first),
                      options);
      return true;
    });
  }
}

}  // namespace plugin
