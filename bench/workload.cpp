#include "workload.hpp"

#include <algorithm>
#include <kvcache/kvcache.hpp>
#include <numeric>
#include <random>
#include <stdexcept>

#include "machine_limits.hpp"
#include "shuffled_allocator.hpp"

namespace bench {
namespace {

using kvcache::detail::ceil_div;

constexpr std::size_t rotation_bytes = std::size_t{512} << 20U;
constexpr int chunk = 512;

std::size_t size_of(std::int64_t count) { return static_cast<std::size_t>(count); }

std::vector<float> given_or_noise(std::span<const float> given, std::int64_t count, unsigned seed) {
  if (!given.empty()) return {given.begin(), given.end()};
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(size_of(count));
  std::generate(values.begin(), values.end(), [&] { return normal(random); });
  return values;
}

/// All but where the layers are.
template <class Layer>
class layered_workload : public workload {
 public:
  double time_attend(kvcache::cpu_context& cpu) override {
    const std::size_t count = spec.new_tokens == 1 ? layers.size() : 1;
    const auto queries = spec.format == "bf16" ? kvcache::input_tensor(bf16_queries_) : kvcache::input_tensor(queries_);
    const double seconds = seconds_of([&] {
      for (std::size_t done = 0; done < count; ++done)
        kvcache::attend(cpu, layers[next_++ % layers.size()], batch, queries, output_, {.chosen = chosen_});
    });
    return seconds / static_cast<double>(count);
  }

  double time_write(kvcache::cpu_context& cpu) override {
    return seconds_of([&] { write_all(cpu, 0); }) / static_cast<double>(layers.size());
  }

  void report_mass(bool is_on) override {
    rows_ = std::vector(batch.rows.begin(), batch.rows.end());
    mass_.clear();
    for (kvcache::batch_row& row : rows_) {
      row.mass = {.first = static_cast<int>(mass_.size()),
                  .tokens = is_on ? std::min(row.tokens, 16) : 0,
                  .entries = layers[0].table.size(row.table_row)};
      mass_.resize(mass_.size() + size_of(std::int64_t{row.mass.tokens} * row.mass.entries));
    }
    batch.rows = rows_;
    batch.block_mass = mass_;
  }

  void read_in_full(bool is_on) override {
    rows_ = std::vector(batch.rows.begin(), batch.rows.end());
    for (kvcache::batch_row& row : rows_) row.selective_from = is_on ? INT32_MAX : 0;
    batch.rows = rows_;
    chosen_ = is_on ? kvcache::chosen_keys{} : lists();
  }

  [[nodiscard]] double layer_bytes() const override { return static_cast<double>(bytes); }
  [[nodiscard]] std::span<const float> output() const override { return output_; }

 protected:
  layered_workload(workload_spec shape, const workload_data& data)
      : spec(std::move(shape)),
        first_(given_or_noise(data.keys, distinct_tokens() * spec.kv_heads * spec.head_size, 1)),
        second_(given_or_noise(data.values, std::int64_t{chunk} * spec.kv_heads * spec.head_size, 2)),
        queries_(given_or_noise(data.queries,
                                std::ssize(spec.lengths) * spec.new_tokens * spec.query_heads * spec.head_size, 3)),
        bf16_queries_(queries_.begin(), queries_.end()),
        output_(queries_.size()) {
    std::mt19937 random(4);
    for (const int length : spec.lengths) {
      std::vector<std::int32_t> runs(size_of(spec.chosen_tokens != 0 ? length / spec.chosen_run : 0));
      std::iota(runs.begin(), runs.end(), 0);
      for (int token = 0; token < spec.new_tokens; ++token) {
        std::shuffle(runs.begin(), runs.end(), random);
        indices_.insert(indices_.end(), runs.begin(), runs.begin() + lists().count);
      }
    }
    chosen_ = lists();
  }

  [[nodiscard]] kvcache::chosen_keys lists() const {
    return {.indices = indices_, .count = spec.chosen_tokens / spec.chosen_run, .run_tokens = spec.chosen_run};
  }

  /// Keys that repeated would be selected in a pattern.
  [[nodiscard]] std::int64_t distinct_tokens() const {
    return spec.read_share < 1 ? kvcache::detail::round_up(spec.lengths.at(0), chunk) : chunk;
  }

  /// Writes the batch, whose tokens start at `position`.
  void write_all(kvcache::cpu_context& cpu, int position) {
    const std::size_t first = size_of(std::int64_t{position} * spec.kv_heads * spec.head_size);
    for (const Layer& layer : layers)
      kvcache::write(cpu, layer, batch, std::span(first_).subspan(first % first_.size()),
                     std::span(second_).subspan(first % second_.size()));
  }

  workload_spec spec;
  std::vector<Layer> layers;
  kvcache::batch_view batch;
  std::size_t bytes = 0;

 private:
  std::vector<float> first_;
  std::vector<float> second_;
  std::vector<float> queries_;
  std::vector<kvcache::bfloat16> bf16_queries_;  // as a model that stores bf16 has them
  std::vector<float> output_;
  std::vector<kvcache::batch_row> rows_;
  std::vector<float> mass_;
  std::vector<std::int32_t> indices_;
  kvcache::chosen_keys chosen_;
  std::size_t next_ = 0;
};

template <class Storage>
using shuffled_cache = kvcache::cache<Storage, kvcache::lru, kvcache::cpu_backend, shuffled_allocator>;

template <class Storage>
class cached_workload final : public layered_workload<typename shuffled_cache<Storage>::view_type::layer_type> {
 public:
  cached_workload(const workload_spec& shape, kvcache::cpu_context& cpu, const workload_data& data)
      : cached_workload::layered_workload(shape, data), cache_(configure()) {
    for (int layer = 0; layer < cache_.view().layers(); ++layer) this->layers.push_back(cache_.view().layer(layer));
    const kvcache::sequence_id prefix = cache_.admit({}).value().id;
    fill(cpu, prefix, shape.shared_tokens);
    std::vector<kvcache::sequence_id> ids;
    for (const int length : shape.lengths)
      fill(cpu, ids.emplace_back(cache_.fork(prefix).value()), length - shape.new_tokens);
    for (const kvcache::sequence_id id : ids) {
      if (!cache_.reserve(id, size_of(shape.new_tokens))) throw std::logic_error("the pool is too small");
    }
    this->batch = cache_.prepare();
    this->write_all(cpu, ids.size() == 1 ? shape.lengths[0] - shape.new_tokens : 0);
  }

 private:
  kvcache::cache_config configure() {
    const workload_spec& shape = this->spec;
    kvcache::cache_config config{.model = {.layers = 1,
                                           .query_heads = shape.query_heads,
                                           .kv_heads = shape.kv_heads,
                                           .head_size = shape.head_size,
                                           .value_size = shape.latent_size},
                                 .pool_bytes = 16 << 20,
                                 .block_size = shape.block_size,
                                 .layout = shape.blocks,
                                 .limits = {.sequences = static_cast<int>(shape.lengths.size()) + 1},
                                 .reading = {.share = shape.read_share}};
    const int block_size = shuffled_cache<Storage>(config).view().layer(0).block_size;
    int blocks = shape.shared_tokens / block_size;
    for (const int length : shape.lengths) blocks += ceil_div(length, block_size) - shape.shared_tokens / block_size;
    this->bytes = shuffled_cache<Storage>::block_bytes(config) * size_of(blocks);
    const std::size_t count = ceil_div(rotation_bytes, this->bytes);
    config.model.layers = static_cast<int>(count);
    config.pool_bytes = count * this->bytes * 9 / 8 + (256 << 20);  // and room for staged keys
    return config;
  }

  void fill(kvcache::cpu_context& cpu, kvcache::sequence_id id, int length) {
    for (auto done = static_cast<int>(cache_.length(id)); done < length; done = static_cast<int>(cache_.length(id))) {
      // Each sequence has tokens of its own, or the cache would share their blocks.
      const std::vector<kvcache::token_id> tokens(size_of(std::min(length - done, chunk - done % chunk)), id.index);
      if (!cache_.reserve(id, tokens.size())) throw std::logic_error("the pool is too small");
      this->batch = cache_.prepare();
      this->write_all(cpu, done);
      cache_.commit(id, tokens);
    }
  }

  shuffled_cache<Storage> cache_;
};

/// Its table is FlashInfer's `indices`, or vLLM's one row.
class foreign_workload final
    : public layered_workload<kvcache::layer_view<kvcache::kv<kvcache::f16>, kvcache::dense_table_view>> {
  static constexpr int block_size = 16;

 public:
  foreign_workload(const workload_spec& shape, kvcache::cpu_context& cpu, const workload_data& data)
      : layered_workload(shape, data), table_(size_of(ceil_div(shape.lengths.at(0), block_size))), slots_(chunk) {
    std::iota(table_.begin(), table_.end(), 0);
    std::shuffle(table_.begin(), table_.end(), std::mt19937(1));
    const auto blocks = static_cast<int>(table_.size());
    const std::int64_t size = shape.head_size;
    const std::int64_t plane = size * shape.kv_heads * block_size;
    kvcache::plane_strides strides{.block = 2 * plane, .head = size, .token = size * shape.kv_heads};
    if (shape.tensors == layout::flashinfer_hnd)
      strides = {.block = 2 * plane, .head = size * block_size, .token = size};
    if (shape.tensors == layout::vllm) strides = {.block = 2 * plane, .head = 2 * size * block_size, .token = 2 * size};

    bytes = size_of(strides.block * blocks) * sizeof(kvcache::half);
    memory_ = kvcache::detail::page_buffer(ceil_div(rotation_bytes, bytes) * bytes);
    for (std::size_t offset = 0; offset < memory_.size(); offset += bytes) {
      auto* keys = reinterpret_cast<kvcache::half*>(memory_.data() + offset);
      layers.push_back({.first = {keys, shape.head_size, strides},
                        .second = {keys + (shape.tensors == layout::vllm ? size : plane), shape.head_size, strides},
                        .table = {table_, blocks, block_size},
                        .blocks = blocks,
                        .block_size = block_size,
                        .query_heads = shape.query_heads,
                        .kv_heads = shape.kv_heads});
    }

    for (int first = 0; first < shape.lengths[0]; first += chunk) {
      slots_.clear();
      for (int at = first; at < std::min(shape.lengths[0], first + chunk); ++at)
        slots_.push_back(std::int64_t{table_[size_of(at / block_size)]} * block_size + at % block_size);
      batch.slots = slots_;
      write_all(cpu, first);
    }
    row_ = {.tokens = shape.new_tokens, .length = shape.lengths[0]};
    batch.rows = {&row_, 1};
  }

 private:
  kvcache::detail::page_buffer memory_;
  std::vector<std::int32_t> table_;
  std::vector<std::int64_t> slots_;
  kvcache::batch_row row_;
};

}  // namespace

double workload_spec::flops() const {
  double visible_pairs = 0;
  for (const int length : lengths) visible_pairs += new_tokens * (length - (new_tokens - 1) / 2.0);
  return 2.0 * (head_size + value_size()) * query_heads * visible_pairs;
}

std::unique_ptr<workload> make_workload(const workload_spec& spec, kvcache::cpu_context& cpu,
                                        const workload_data& data) {
  using kvcache::kv;
  const auto make = [&]<class Storage>(Storage) -> std::unique_ptr<workload> {
    return std::make_unique<cached_workload<Storage>>(spec, cpu, data);
  };
  if (spec.tensors != layout::own) return std::make_unique<foreign_workload>(spec, cpu, data);
  if (spec.latent_size != 0) return make(kvcache::latent<kvcache::f16>());
  if (spec.format == "f16") return make(kv<kvcache::f16>());
  if (spec.format == "bf16") return make(kv<kvcache::bf16>());
  if (spec.format == "int8") return make(kv<kvcache::int8>());
  if (spec.format == "fp8-e4m3") return make(kv<kvcache::fp8_e4m3>());
  if (spec.format == "fp8-e5m2") return make(kv<kvcache::fp8_e5m2>());
  if (spec.format == "int4") return make(kv<kvcache::int4>());
  if (spec.format == "f32") return make(kv<kvcache::f32>());
  throw std::invalid_argument("no format is named " + spec.format);
}

}  // namespace bench
