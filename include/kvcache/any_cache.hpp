#pragma once

// A cache whose policies are named at run time. This header compiles no kernel and needs no CUDA Toolkit: one file of
// the program includes any_pool.hpp, and lists the pool types that names may choose from.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvcache/cache.hpp"
#include "kvcache/eviction/any_eviction.hpp"
#include "kvcache/view/attend_options.hpp"

struct CUstream_st;  // NOLINT(readability-identifier-naming): what a cudaStream_t points to

namespace kvcache {

class cpu_context;
class cuda_context;

namespace detail {

/// Refers to one of the two.
struct any_context {
  any_context(cpu_context& context) noexcept : cpu(&context) {}
  any_context(cuda_context& context) noexcept : cuda(&context) {}

  cpu_context* cpu = nullptr;
  cuda_context* cuda = nullptr;
};

class pool_interface;

}  // namespace detail

/// One state of an `any_layer`. `read_state` and `write_state` take it as they do a `state_view`.
struct any_state {
  const detail::pool_interface* pool = nullptr;
  int layer = 0;
  bool is_convolution = false;

  int rows = 0;
  int row_bytes = 0;

  [[nodiscard]] bool empty() const noexcept { return rows == 0; }
  [[nodiscard]] std::int64_t bytes() const noexcept { return std::int64_t{rows} * row_bytes; }
};

/// One layer of an `any_cache`. The kernels take it as they do a `layer_view`, whose fields and calls these are.
struct any_layer {
  const detail::pool_interface* pool = nullptr;
  int index = 0;

  int first_width = 0;  ///< Of the two tensors that `write` takes.
  int second_width = 0;
  int block_size = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int window = 0;
  int chunk = 0;
  int group = 0;
  memory_space space = memory_space::host;
  bool is_shared = false;
  bool is_latent = false;
  index_shape index_keys{};  ///< Of its index plane.
  any_state recurrent{};
  any_state convolution{};
  summary_view summaries{};

  [[nodiscard]] bool has_keys() const noexcept { return kv_heads != 0; }
  [[nodiscard]] int key_size() const noexcept { return first_width + (is_latent ? second_width : 0); }
  [[nodiscard]] int value_size() const noexcept { return is_latent ? first_width : second_width; }
};

namespace detail {

/// A `kv_pool` of any storage and back end, with its kernels.
class pool_interface {
 public:
  virtual ~pool_interface() = default;

  [[nodiscard]] virtual std::size_t block_bytes() const noexcept = 0;
  [[nodiscard]] virtual pool_description describe() = 0;
  [[nodiscard]] virtual int layers() const noexcept = 0;
  [[nodiscard]] virtual any_layer layer(int index) const = 0;

  virtual void check(CUstream_st* stream) = 0;
  virtual batch_view apply(const step_plan& plan, CUstream_st* stream) = 0;
  [[nodiscard]] virtual batch_view padded(int rows, std::int64_t tokens) const = 0;
  virtual bool fetch_mass() = 0;
  virtual std::span<const float> take_mass() = 0;

  virtual void write(any_context context, int layer, const batch_view& batch, input_tensor first,
                     input_tensor second) const = 0;
  virtual void attend(any_context context, int layer, const batch_view& batch, input_tensor queries,
                      output_tensor output, const attend_options& options) const = 0;
  virtual void gather(any_context context, int layer, std::int32_t table_row, position_range positions,
                      output_tensor first, output_tensor second) const = 0;
  virtual void write_index(any_context context, int layer, const batch_view& batch, input_tensor rows) const = 0;
  virtual void gather_index(any_context context, int layer, std::int32_t table_row, position_range entries,
                            output_tensor rows) const = 0;
  virtual void read_state(any_context context, const any_state& state, const batch_view& batch,
                          std::span<std::byte> states) const = 0;
  virtual void write_state(any_context context, const any_state& state, const batch_view& batch,
                           std::span<const std::byte> states, int back) const = 0;
  virtual void move_drafts(any_context context, int layer, const draft_path& path) const = 0;
};

}  // namespace detail

/// A storage on a back end, under the names that choose it. any_pool.hpp makes these.
struct pool_type {
  std::string storage;
  std::string backend;

  // For the library.
  std::size_t (*block_bytes)(const cache_config&, const any_eviction&);
  manager_config (*size_manager)(const cache_config&, int layers_apart, bool interleaves);
  std::unique_ptr<detail::pool_interface> (*make)(const manager<any_eviction>&, const pool_config&);
};

struct cache_policies {
  std::string storage = "f16";   ///< A pool type's name. A format's other usual spellings, such as `FP16`, work too.
  std::string eviction = "lru";  ///< One of `any_eviction::names`.
  std::string backend = "cpu";
  token_budget budget{};  ///< For an eviction policy that drops tokens.
};

namespace detail {

[[nodiscard]] inline const pool_type& find_pool_type(std::span<const pool_type> types, const cache_policies& policies) {
  const std::string_view prefix = policies.storage.starts_with("latent-") ? "latent-" : "";
  const std::string storage = std::string(prefix) + canonical_format_name(policies.storage.substr(prefix.size()));
  std::vector<std::string_view> storages;
  std::vector<std::string_view> backends;
  for (const pool_type& type : types) {
    if (std::find(backends.begin(), backends.end(), type.backend) == backends.end())
      backends.emplace_back(type.backend);
    if (type.backend != policies.backend) continue;
    if (type.storage == policies.storage || type.storage == storage) return type;
    storages.emplace_back(type.storage);
  }
  if (storages.empty()) fail("backend (", policies.backend, ") must be one of those compiled in: ", joined(backends));
  fail("storage (", policies.storage, ") must be one of ", joined(storages));
}

/// Gives a `pool_interface` the calls of a `kv_pool`.
class any_pool {
 public:
  struct view_type {
    const pool_interface* pool;

    [[nodiscard]] int layers() const noexcept { return pool->layers(); }
    [[nodiscard]] any_layer layer(int index) const { return pool->layer(index); }
  };

  any_pool(const manager<any_eviction>& driver, const pool_type& type, const pool_config& config)
      : pool_(type.make(driver, config)) {}

  void check(CUstream_st* stream = nullptr) { pool_->check(stream); }
  batch_view apply(const step_plan& plan, CUstream_st* stream = nullptr) { return pool_->apply(plan, stream); }
  [[nodiscard]] view_type view() const noexcept { return {pool_.get()}; }
  [[nodiscard]] std::size_t block_bytes() const noexcept { return pool_->block_bytes(); }
  [[nodiscard]] pool_interface& backend() const noexcept { return *pool_; }
  [[nodiscard]] pool_description describe() { return pool_->describe(); }

 private:
  std::unique_ptr<pool_interface> pool_;
};

}  // namespace detail

/// A `cache` whose storage, eviction and back end are chosen by name. It has the same calls and gives the same bits.
/// On CUDA, `prepare` takes a stream.
class any_cache : public detail::basic_cache<detail::any_pool, any_eviction, free_list, flat_table> {
 public:
  /// A name that is unknown throws `usage_error`, which lists the known ones. `types` need not outlive the call.
  any_cache(std::span<const pool_type> types, const cache_policies& policies, const cache_config& config)
      : any_cache(detail::find_pool_type(types, policies), any_eviction(policies.eviction, policies.budget), config) {}

  /// The bytes of one block of such a cache, for sizing its pool.
  [[nodiscard]] static std::size_t block_bytes(std::span<const pool_type> types, const cache_policies& policies,
                                               const cache_config& config) {
    return detail::find_pool_type(types, policies)
        .block_bytes(config, any_eviction(policies.eviction, policies.budget));
  }
  using basic_cache::block_bytes;

 private:
  any_cache(const pool_type& type, any_eviction eviction, const cache_config& config)
      : basic_cache(type.size_manager(config, detail::layers_apart(eviction), false), std::move(eviction), type,
                    detail::whole_pool(config)) {}
};

// `context` is a `cpu_context` or a `cuda_context`, to suit the cache's back end.

inline void write(detail::any_context context, const any_layer& layer, const batch_view& batch, input_tensor first,
                  input_tensor second) {
  layer.pool->write(context, layer.index, batch, first, second);
}

inline void attend(detail::any_context context, const any_layer& layer, const batch_view& batch, input_tensor queries,
                   output_tensor output, const attend_options& options = {}) {
  layer.pool->attend(context, layer.index, batch, queries, output, options);
}

inline void gather(detail::any_context context, const any_layer& layer, std::int32_t table_row,
                   position_range positions, output_tensor first, output_tensor second) {
  layer.pool->gather(context, layer.index, table_row, positions, first, second);
}

inline void write_index(detail::any_context context, const any_layer& layer, const batch_view& batch,
                        input_tensor rows) {
  layer.pool->write_index(context, layer.index, batch, rows);
}

inline void gather_index(detail::any_context context, const any_layer& layer, std::int32_t table_row,
                         position_range entries, output_tensor rows) {
  layer.pool->gather_index(context, layer.index, table_row, entries, rows);
}

inline void read_state(detail::any_context context, const any_state& state, const batch_view& batch,
                       std::span<std::byte> states) {
  state.pool->read_state(context, state, batch, states);
}

inline void write_state(detail::any_context context, const any_state& state, const batch_view& batch,
                        std::span<const std::byte> states, int back = 0) {
  state.pool->write_state(context, state, batch, states, back);
}

inline void move_drafts(detail::any_context context, const any_layer& layer, const draft_path& path) {
  layer.pool->move_drafts(context, layer.index, path);
}

}  // namespace kvcache
