#pragma once

// The tests in kernels/ are compiled once, against this interface, and linked with each back end.

#include <cstddef>
#include <kvcache/core/config.hpp>
#include <kvcache/core/step_plan.hpp>
#include <kvcache/eviction/budget.hpp>
#include <kvcache/manager/requests.hpp>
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
    if (uses_integer_dots && (storage.first == number::int4 || storage.second == number::int4)) return 2e-2;
    if (uses_integer_dots && (storage.first == number::int8 || storage.second == number::int8)) return 1e-3;
    if (uses_bf16_dots && storage.first == number::bf16) return 1e-2;
    if (!uses_tensor_cores || storage.first == number::f32 || storage.first == number::grouped) return 1e-5;
    return storage.first == number::bf16 || storage.second == number::bf16 ? 1e-2 : 1e-3;
  }
};

struct attend_request {
  std::vector<float> queries{};
  std::vector<float> sink_queries{};
  std::vector<float> sink_logits{};
  float scale = 0;
  float soft_cap = 0;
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
};

/// A cache and its kernels. It borrows a pool, and writes into outputs, that start as NaN.
class device_cache {
 public:
  virtual ~device_cache() = default;

  virtual std::optional<kvcache::admission> admit(const tokens& prompt, const kvcache::request_options& options) = 0;
  virtual bool reserve(kvcache::sequence_id id, std::size_t count) = 0;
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

// Each back end defines these.
std::vector<variant> variants();
std::unique_ptr<device_cache> make_cache(const cache_spec& spec, const variant& way);
foreign_result write_and_attend(const foreign_spec& spec, const variant& way, const planes& values,
                                const std::vector<float>& queries);

}  // namespace test
