#pragma once

// The tests in kernels/ are compiled once, against this interface, and linked with each back end.

#include <cmath>
#include <cstddef>
#include <functional>
#include <kvcache/core/config.hpp>
#include <kvcache/core/step_plan.hpp>
#include <kvcache/eviction/budget.hpp>
#include <kvcache/manager/detail/block_transfers.hpp>
#include <kvcache/manager/requests.hpp>
#include <kvcache/view/detail/pool_description.hpp>
#include <kvcache/view/tensor.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/checks.hpp"
#include "support/reference.hpp"

namespace test {

struct storage_kind {
  number first = number::f16;
  number second = first;
  bool is_latent = false;

  [[nodiscard]] number keys() const { return is_latent ? second : first; }
  [[nodiscard]] bool has(number format) const { return first == format || second == format; }
  friend bool operator==(const storage_kind&, const storage_kind&) = default;
};

/// The storage policies that every back end is tested with.
inline const std::vector<storage_kind> all_storage{{.first = number::f32},
                                                   {.first = number::f16},
                                                   {.first = number::bf16},
                                                   {.first = number::int8},
                                                   {.first = number::int8, .second = number::int4},
                                                   {.first = number::int4},
                                                   {.first = number::e4m3, .second = number::e5m2},
                                                   {.first = number::grouped}};
inline constexpr storage_kind latent_storage{.first = number::int4, .second = number::int8, .is_latent = true};

/// All of those, and `latent_storage`.
[[nodiscard]] inline std::vector<storage_kind> every_storage() {
  std::vector<storage_kind> kinds = all_storage;
  kinds.push_back(latent_storage);
  return kinds;
}

/// One layer of four query heads, for any storage.
[[nodiscard]] inline kvcache::model_shape small_layer(const storage_kind& storage = {}) {
  if (storage.is_latent) return {.layers = 1, .query_heads = 4, .kv_heads = 1, .head_size = 96, .value_size = 64};
  return {.layers = 1, .query_heads = 4, .kv_heads = 2, .head_size = 64};
}

/// Those that a table of cells is tested with.
inline const std::vector<storage_kind> cell_storage{{.first = number::f16},
                                                    {.first = number::q8_0},
                                                    {.first = number::q4_0},
                                                    {.first = number::q8_0, .second = number::q4_0},
                                                    {.first = number::f16, .second = number::q8_0},
                                                    {.first = number::e4m3, .second = number::int4}};

/// One way for a back end to compute: an instruction set, or a type of input.
struct variant {
  std::string name;
  int code = 0;  // for the back end to read
  number inputs = number::f32;
  bool uses_tensor_cores = false;  // where the storage allows
  bool passes_floats = false;      // whatever type its inputs were rounded to
  bool uses_integer_dots = false;
  bool uses_bf16_dots = false;

  [[nodiscard]] double tolerance(const storage_kind& storage) const {
    // Less than a quarter of what these formats lose of unit noise.
    if (uses_integer_dots && (storage.has(number::int4) || storage.has(number::q4_0))) return 2e-2;
    if (uses_integer_dots && (storage.has(number::int8) || storage.has(number::q8_0))) return 1e-3;
    if (uses_bf16_dots && storage.first == number::bf16) return 1e-2;
    if (!uses_tensor_cores || storage.first == number::f32 || storage.first == number::grouped) return 1e-5;
    if (storage.has(number::q8_0) || storage.has(number::q4_0)) return 1e-5;
    return storage.has(number::bf16) ? 1e-2 : 1e-3;
  }
};

/// One value of a mask.
struct mask_place {
  int row;       // in the table
  int position;  // of the query
  int head;
  int key;
};

struct test_mask {
  std::function<float(mask_place)> rule{};  // no mask if empty
  number type = number::f32;
  int heads = 1;
  bool holds_distances = false;
  bool is_strided = false;  // head-major, with gaps, so that no row is aligned

  std::vector<float> values{};
  int keys = 0;
  kvcache::tensor_strides strides{};

  /// Makes the values for a batch. Those that belong to no key are NaN.
  void fill(const std::vector<kvcache::batch_row>& rows);
  [[nodiscard]] std::size_t index(int token, int head, int key) const {
    return static_cast<std::size_t>(token * strides.token + (heads == 1 ? 0 : head * strides.head) + key);
  }
};

/// One entry of a list of chosen keys.
struct list_place {
  int row;       // in the table
  int position;  // of the query
  int head;
  int entry;
};

struct test_lists {
  std::function<int(list_place)> rule{};  // no lists if empty
  int count = 0;
  int heads = 1;
  int run_tokens = 1;

  std::vector<std::int32_t> indices{};
  int group_size = 1;  // query heads for each list

  void fill(const std::vector<kvcache::batch_row>& rows, int query_heads);
  /// Whether the query's list has the key, or there are no lists.
  [[nodiscard]] bool allows(int token, int query_head, int key) const;
};

struct attend_request {
  std::vector<float> queries{};
  std::vector<float> sink_queries{};
  std::vector<float> sink_logits{};
  float scale = 0;
  float soft_cap = 0;
  test_mask mask{};
  std::vector<float> alibi_slopes{};
  bool is_causal = true;
  std::vector<kvcache::position_range> images{};  // whose tokens see each other
  std::vector<std::int32_t> mask_positions{};
  test_lists chosen{};
  bool reads_encoder = false;

  [[nodiscard]] int mask_position(int position) const {
    for (const kvcache::position_range image : images) position = image.contains(position) ? image.end - 1 : position;
    return position;
  }

  /// What is added to a logit, or −∞ if the mask or a list hides its key.
  [[nodiscard]] double bias(int token, int head, int key, int distance) const {
    const double slope = alibi_slopes.empty() ? 0 : alibi_slopes.at(static_cast<std::size_t>(head));
    const float value = mask.values.empty() ? 0 : mask.values.at(mask.index(token, head, key));
    if (value <= -1e30F || !chosen.allows(token, head, key)) return -HUGE_VAL;
    return mask.holds_distances ? slope * value : value - slope * std::abs(distance);
  }
};

struct attend_result {
  std::vector<float> output;
  std::vector<float> log_sum_exp;
  std::vector<float> block_mass;  // of all layers so far
};

struct planes {
  std::vector<float> first;
  std::vector<float> second;
};

struct cache_spec {
  kvcache::model_shape model{};
  storage_kind storage{};
  int blocks = 64;  // and as many again for each part of staged keys
  int block_size = 0;
  kvcache::block_layout layout = kvcache::block_layout::native;
  kvcache::token_retention retention{};
  int threads = 2;
  std::optional<kvcache::token_budget> budget{};  // ranks by attention; `retention` is then its sinks and context
  kvcache::selective_reading reading{};
};

/// A cache and its kernels. It borrows a pool, and writes into outputs, that start as NaN.
class device_cache {
 public:
  virtual ~device_cache() = default;

  virtual std::optional<kvcache::admission> admit(const tokens& prompt, const kvcache::request_options& options) = 0;
  virtual bool reserve(kvcache::sequence_id id, std::size_t count) = 0;
  virtual bool reserve_drafts(kvcache::sequence_id id, const std::vector<std::int32_t>& parents) = 0;
  virtual void accept(kvcache::sequence_id id, const std::vector<std::int32_t>& path) = 0;
  virtual void attach_encoder(kvcache::sequence_id id, kvcache::sequence_id encoder) = 0;
  virtual void commit(kvcache::sequence_id id, std::span<const kvcache::token_id> ids) = 0;
  virtual kvcache::sequence_id fork(kvcache::sequence_id id) = 0;
  virtual std::size_t truncate(kvcache::sequence_id id, std::size_t length) = 0;
  virtual void release(kvcache::sequence_id id) = 0;
  [[nodiscard]] virtual kvcache::cache_statistics statistics() const = 0;

  [[nodiscard]] virtual int block_size() const = 0;

  [[nodiscard]] virtual int group(int layer) const = 0;
  /// The first position of each block that the layer has of a sequence.
  [[nodiscard]] virtual std::vector<int> held(int layer, int table_row) const = 0;

  virtual void observe() = 0;
  virtual const kvcache::step_plan& prepare() = 0;
  virtual void write(int layer, const planes& values) = 0;
  virtual attend_result attend(int layer, const attend_request& request) = 0;
  virtual planes gather(int layer, kvcache::sequence_id id, kvcache::position_range positions) = 0;
  virtual std::vector<std::byte> pool_bytes() = 0;

  // What the tiers ask of a cache.
  device_cache& pool() { return *this; }
  virtual kvcache::detail::pool_description describe() = 0;
  virtual std::unique_ptr<kvcache::detail::block_transfers> transfers() = 0;
  [[nodiscard]] virtual const kvcache::layer_groups& groups() const = 0;
  [[nodiscard]] virtual std::size_t block_bytes() const = 0;
};

/// An engine's own f16 tensors, as strides into one array, with a table of its own.
struct foreign_spec {
  int query_heads;
  int kv_heads;
  int head_size;
  int block_size;
  int blocks;
  std::int64_t block_stride;
  std::int64_t head_stride;
  std::int64_t token_stride;
  std::int64_t value_offset;
  std::vector<std::vector<std::int32_t>> table;
  bool is_ragged;
  std::vector<kvcache::batch_row> rows;
  std::vector<std::int64_t> slots;
};

struct foreign_result {
  std::vector<float> memory;  // starts as NaN
  attend_result attention;
};

/// An engine's own cells, [cell][head][channel] as in llama.cpp, which are all written.
struct cells_spec {
  storage_kind storage{};
  int query_heads = 4;
  int kv_heads = 2;
  int head_size = 64;
  int window = 0;
  int cells = 0;
  std::vector<std::vector<std::int32_t>> table{};  // rows are padded with −1
  std::vector<kvcache::batch_row> rows{};
  int masses = 0;
};

// Each back end defines these.
std::vector<variant> variants();
std::unique_ptr<device_cache> make_cache(const cache_spec& spec, const variant& way);
foreign_result write_and_attend(const foreign_spec& spec, const variant& way, const planes& values,
                                const std::vector<float>& queries);
attend_result write_and_attend(const cells_spec& spec, const variant& way, const planes& values,
                               const attend_request& request);

}  // namespace test
