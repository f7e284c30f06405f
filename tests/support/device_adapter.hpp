#pragma once

// Implements support/device.hpp for a `Device`, which has a `backend`, a `context`, `prepare(cache)`,
// `upload(vector)`, which returns a span that stays valid, and `download(span)`.

#include <algorithm>
#include <cmath>
#include <kvcache/interop/ggml.hpp>
#include <kvcache/kvcache.hpp>
#include <numeric>
#include <stdexcept>

#include "support/device.hpp"

namespace test {

/// A user's grouped format: five values in f16, last first.
struct backwards {
  static constexpr int channels = 5;
  struct code {
    kvcache::half values[channels];
  };

  KVCACHE_HOST_DEVICE static code encode(const float (&values)[channels]) noexcept {
    code group;
    for (int i = 0; i < channels; ++i) group.values[i] = kvcache::half(values[channels - 1 - i]);
    return group;
  }
  KVCACHE_HOST_DEVICE static void decode(const code& group, float (&values)[channels]) noexcept {
    for (int i = 0; i < channels; ++i) values[i] = static_cast<float>(group.values[channels - 1 - i]);
  }
};

/// `lru` or `sink_window`, as one type.
struct maybe_streaming : kvcache::lru {
  kvcache::token_retention kept;
  [[nodiscard]] kvcache::token_retention retention() const noexcept { return kept; }
};

template <class To, class From>
std::vector<To> converted(const std::vector<From>& values) {
  std::vector<To> result(values.size());
  std::transform(values.begin(), values.end(), result.begin(),
                 [](From value) { return To(static_cast<float>(value)); });
  return result;
}

template <class Device>
kvcache::input_tensor input(Device& device, const std::vector<float>& values, number type,
                            kvcache::tensor_strides strides = {}) {
  if (type == number::f16) return {device.upload(converted<kvcache::half>(values)), strides};
  if (type == number::bf16) return {device.upload(converted<kvcache::bfloat16>(values)), strides};
  return {device.upload(values), strides};
}

template <class Device>
std::span<float> poisoned(Device& device, std::int64_t count) {
  return device.upload(std::vector<float>(static_cast<std::size_t>(count), NAN));
}

template <class Device, class Layer>
attend_result run_attend(Device& device, const Layer& layer, const kvcache::batch_view& batch,
                         const attend_request& request, number type) {
  const std::int64_t heads = std::ssize(request.queries) / layer.key_size();
  const auto output = poisoned(device, heads * layer.value_size());
  const auto log_sum_exp = poisoned(device, heads);
  const test_lists& chosen = request.chosen;
  const test_mask& mask = request.mask;
  const auto mask_values =
      input(device, mask.values, mask.type, mask.is_strided ? mask.strides : kvcache::tensor_strides{});
  kvcache::attend(device.context, layer, batch, input(device, request.queries, type), output,
                  {.scale = request.scale,
                   .soft_cap = request.soft_cap,
                   .sink_queries = input(device, request.sink_queries, type),
                   .sink_logits = device.upload(request.sink_logits),
                   .log_sum_exp = log_sum_exp,
                   .mask = {mask_values, mask.keys, mask.heads, mask.holds_distances},
                   .alibi_slopes = device.upload(request.alibi_slopes),
                   .is_causal = request.is_causal,
                   .mask_positions = device.upload(request.mask_positions),
                   .chosen = {device.upload(chosen.indices), chosen.count, chosen.heads, chosen.run_tokens}});
  return {device.download(output), device.download(log_sum_exp),
          device.download(std::span(batch.block_mass.data(), static_cast<std::size_t>(batch.block_mass.size())))};
}

template <class Device, class Cache>
class cache_adapter final : public device_cache {
 public:
  template <class Eviction>
  cache_adapter(const cache_spec& spec, const variant& way, Eviction eviction)
      : device_(way, spec.threads),
        inputs_(way.passes_floats ? number::f32 : way.inputs),
        cache_(config_for(spec), std::move(eviction)) {}

  std::optional<kvcache::admission> admit(const tokens& prompt, const kvcache::request_options& options) override {
    return cache_.admit(prompt, options);
  }
  bool reserve(kvcache::sequence_id id, std::size_t count) override { return cache_.reserve(id, count); }
  bool reserve_drafts(kvcache::sequence_id id, const std::vector<std::int32_t>& parents) override {
    return cache_.reserve_drafts(id, parents);
  }
  void accept(kvcache::sequence_id id, const std::vector<std::int32_t>& path) override {
    cache_.accept(device_.context, id, path);
  }
  void attach_encoder(kvcache::sequence_id id, kvcache::sequence_id encoder) override {
    cache_.attach_encoder(id, encoder);
  }
  void commit(kvcache::sequence_id id, std::span<const kvcache::token_id> ids) override { cache_.commit(id, ids); }
  kvcache::sequence_id fork(kvcache::sequence_id id) override { return cache_.fork(id).value(); }
  std::size_t truncate(kvcache::sequence_id id, std::size_t length) override { return cache_.truncate(id, length); }
  void release(kvcache::sequence_id id) override { cache_.release(id); }
  [[nodiscard]] kvcache::cache_statistics statistics() const override { return cache_.statistics(); }

  [[nodiscard]] int block_size() const override { return cache_.view().layer(0).block_size; }

  [[nodiscard]] int group(int layer) const override { return cache_.view().layer(layer).group; }
  [[nodiscard]] std::vector<int> held(int layer, int table_row) const override {
    const auto table = cache_.table(group(layer));
    std::vector<int> starts(static_cast<std::size_t>(table.size(table_row)));
    for (int index = 0; int& start : starts) start = table.entry(table_row, index++).first_position;
    return starts;
  }

  void observe() override {
    cache_.observe();
    device_.download(pool_.first(0));  // waits, as sampling would
  }

  const kvcache::step_plan& prepare() override {
    batch_ = device_.prepare(cache_);
    return cache_.plan();
  }

  void write(int layer, const planes& values) override {
    kvcache::write(device_.context, cache_.view().layer(layer), batch_, input(device_, values.first, inputs_),
                   input(device_, values.second, inputs_));
  }

  attend_result attend(int layer, const attend_request& request) override {
    return run_attend(device_, cache_.view().layer(layer), request.reads_encoder ? batch_.cross() : batch_, request,
                      inputs_);
  }

  planes gather(int layer, kvcache::sequence_id id, kvcache::position_range positions) override {
    const auto view = cache_.view().layer(layer);
    const std::int64_t heads = std::int64_t{positions.end - positions.begin} * view.kv_heads;
    const auto first = poisoned(device_, heads * view.first.width);
    const auto second = poisoned(device_, heads * view.second.width);
    kvcache::gather(device_.context, view, id.index, positions, first, second);
    return {device_.download(first), device_.download(second)};
  }

  std::vector<std::byte> pool_bytes() override { return device_.download(pool_); }

  kvcache::detail::pool_description describe() override { return cache_.pool().describe(); }
  std::unique_ptr<kvcache::detail::block_transfers> transfers() override { return cache_.transfers(); }
  [[nodiscard]] const kvcache::layer_groups& groups() const override { return cache_.groups(); }
  [[nodiscard]] std::size_t block_bytes() const override { return cache_.block_bytes(); }

 private:
  kvcache::cache_config config_for(const cache_spec& spec) {
    kvcache::cache_config config{.model = spec.model,
                                 .block_size = spec.block_size,
                                 .layout = spec.layout,
                                 .limits = {.sequences = 8, .rewind = 4},
                                 .reading = spec.reading};
    const kvcache::detail::pool_layout<typename Cache::view_type::layer_type::storage> layout(
        kvcache::layer_groups(spec.model).places(), spec.block_size, spec.layout);
    constexpr std::byte nan_in_every_format{0xFF};
    config.memory = pool_ = device_.upload(
        std::vector(Cache::block_bytes(config) * static_cast<std::size_t>(spec.blocks * (1 + layout.staging_parts())),
                    nan_in_every_format));
    return config;
  }

  Device device_;
  number inputs_;
  std::span<std::byte> pool_;
  Cache cache_;
  kvcache::batch_view batch_;
};

template <class Device, class Storage, class Allocator = kvcache::free_list, class Table = kvcache::flat_table>
std::unique_ptr<device_cache> adapt(const cache_spec& spec, const variant& way) {
  const auto make = [&]<class Eviction>(Eviction eviction) {
    using cache = kvcache::cache<Storage, Eviction, typename Device::backend, Allocator, Table>;
    return std::make_unique<cache_adapter<Device, cache>>(spec, way, std::move(eviction));
  };
  if (spec.budget) return make(kvcache::budget<>(*spec.budget));
  return make(maybe_streaming{{}, spec.retention});
}

template <class Device, class Int4Table = kvcache::paged_table, class F32Table = kvcache::flat_table>
std::unique_ptr<device_cache> make_cache_on(const cache_spec& spec, const variant& way) {
  using namespace kvcache;
  if (spec.storage == all_storage[0]) return adapt<Device, kv<f32>, free_list, F32Table>(spec, way);
  if (spec.storage == all_storage[1]) return adapt<Device, kv<f16>>(spec, way);
  if (spec.storage == all_storage[2]) return adapt<Device, kv<bf16>>(spec, way);
  if (spec.storage == all_storage[3]) return adapt<Device, kv<int8>>(spec, way);
  if (spec.storage == all_storage[4]) return adapt<Device, kv<int8, kvcache::int4>>(spec, way);
  if (spec.storage == all_storage[5]) return adapt<Device, kv<kvcache::int4>, lowest_first, Int4Table>(spec, way);
  if (spec.storage == all_storage[6]) return adapt<Device, kv<fp8_e4m3, fp8_e5m2>>(spec, way);
  if (spec.storage == all_storage[7]) return adapt<Device, kv<backwards>>(spec, way);
  if (spec.storage == latent_storage) return adapt<Device, latent<kvcache::int4, int8>>(spec, way);
  throw std::logic_error("no such storage is compiled in");
}

template <class Device>
foreign_result write_and_attend_on(const foreign_spec& spec, const variant& way, const planes& values,
                                   const std::vector<float>& queries) {
  Device device(way, 2);
  const auto memory =
      device.upload(std::vector(static_cast<std::size_t>(spec.blocks * spec.block_stride), kvcache::half(NAN)));
  const kvcache::plane_strides strides{
      .block = spec.block_stride, .head = spec.head_stride, .token = spec.token_stride};
  const kvcache::batch_view batch{.rows = device.upload(spec.rows), .slots = device.upload(spec.slots)};

  const auto run = [&]<class Table>(Table table) -> foreign_result {
    const kvcache::layer_view<kvcache::kv<kvcache::f16>, Table> layer{
        .first = {.codes = memory.data(), .width = spec.head_size, .strides = strides},
        .second = {.codes = memory.data() + spec.value_offset, .width = spec.head_size, .strides = strides},
        .table = table,
        .blocks = spec.blocks,
        .block_size = spec.block_size,
        .query_heads = spec.query_heads,
        .kv_heads = spec.kv_heads,
        .space = Device::backend::space};
    kvcache::write(device.context, layer, batch, input(device, values.first, way.inputs),
                   input(device, values.second, way.inputs));
    const attend_result attention = run_attend(device, layer, batch, {.queries = queries}, way.inputs);
    return {converted<float>(device.download(memory)), attention};
  };

  std::vector<std::int32_t> blocks;
  std::vector<std::int32_t> starts{0};
  for (const auto& row : spec.table) {
    blocks.insert(blocks.end(), row.begin(), row.end());
    if (!spec.is_ragged) blocks.resize(starts.size() * static_cast<std::size_t>(spec.blocks), INT32_MAX);
    starts.push_back(static_cast<std::int32_t>(blocks.size()));
  }
  if (spec.is_ragged)
    return run(kvcache::ragged_table_view{device.upload(starts), device.upload(blocks), spec.block_size});
  return run(kvcache::dense_table_view{device.upload(blocks), spec.blocks, spec.block_size});
}

template <class Format, class Device>
kvcache::plane_view<Format> plane_of_cells(Device& device, const cells_spec& spec) {
  using plane_type = kvcache::plane_view<Format>;
  plane_type plane{.width = spec.head_size};
  const std::int64_t head = plane.packs() * kvcache::detail::packing<Format>::pack_size;
  const auto heads = static_cast<std::size_t>(spec.cells) * static_cast<std::size_t>(spec.kv_heads);
  plane.codes = device.upload(std::vector<typename plane_type::code>(heads * static_cast<std::size_t>(head))).data();
  plane.strides = {.block = head * spec.kv_heads, .head = head, .token = head * spec.kv_heads};
  if constexpr (kvcache::scaled_format<Format>) {
    plane.scales = device.upload(std::vector<typename plane_type::scale_type>(heads)).data();
    plane.scale_strides = {.block = spec.kv_heads, .head = 1, .token = spec.kv_heads};
  }
  return plane;
}

template <class Device, class Key, class Value>
attend_result attend_to_cells(const cells_spec& spec, const variant& way, const planes& values,
                              const attend_request& request) {
  Device device(way, 3);
  std::size_t row_size = 0;
  for (const auto& row : spec.table) row_size = std::max(row_size, row.size());
  std::vector<std::int32_t> cells;
  for (const auto& row : spec.table) {
    cells.insert(cells.end(), row.begin(), row.end());
    cells.insert(cells.end(), row_size - row.size(), -1);
  }
  const kvcache::layer_view<kvcache::kv<Key, Value>, kvcache::cell_table_view> layer{
      .first = plane_of_cells<Key>(device, spec),
      .second = plane_of_cells<Value>(device, spec),
      .table = {device.upload(cells), static_cast<std::int32_t>(row_size)},
      .blocks = spec.cells,
      .block_size = 1,
      .query_heads = spec.query_heads,
      .kv_heads = spec.kv_heads,
      .window = spec.window,
      .space = Device::backend::space};
  std::vector<std::int64_t> slots(static_cast<std::size_t>(spec.cells));
  std::iota(slots.begin(), slots.end(), 0);
  const number inputs = way.passes_floats ? number::f32 : way.inputs;
  kvcache::write(device.context, layer, {.slots = device.upload(slots)}, input(device, values.first, inputs),
                 input(device, values.second, inputs));
  const auto mass = device.upload(std::vector<float>(static_cast<std::size_t>(spec.masses)));
  return run_attend(device, layer, {.rows = device.upload(spec.rows), .block_mass = mass}, request, inputs);
}

template <class Device>
attend_result write_and_attend_on(const cells_spec& spec, const variant& way, const planes& values,
                                  const attend_request& request) {
  using namespace kvcache;
  if (spec.storage == cell_storage[0]) return attend_to_cells<Device, f16, f16>(spec, way, values, request);
  if (spec.storage == cell_storage[1]) return attend_to_cells<Device, q8_0, q8_0>(spec, way, values, request);
  if (spec.storage == cell_storage[2]) return attend_to_cells<Device, q4_0, q4_0>(spec, way, values, request);
  if (spec.storage == cell_storage[3]) return attend_to_cells<Device, q8_0, q4_0>(spec, way, values, request);
  if (spec.storage == cell_storage[4]) return attend_to_cells<Device, f16, q8_0>(spec, way, values, request);
  if (spec.storage == cell_storage[5])
    return attend_to_cells<Device, fp8_e4m3, kvcache::int4>(spec, way, values, request);
  throw std::logic_error("no such storage is compiled in");
}

}  // namespace test
