#pragma once

// An engine whose keys depend only on a token and its position, and whose recurrent layer computes s ← 2s + x, with a
// convolution that keeps the last three inputs.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "support/any_device.hpp"
#include "support/checks.hpp"

namespace test {

struct toy_state {
  std::uint32_t sum = 0;
  std::array<std::uint32_t, 3> inputs{};

  [[nodiscard]] toy_state after(kvcache::token_id token) const {
    const auto input = static_cast<std::uint32_t>(token);
    return {2 * sum + input, {inputs[1], inputs[2], input}};
  }
  [[nodiscard]] static toy_state of(const tokens& all) {
    toy_state state;
    for (const kvcache::token_id token : all) state = state.after(token);
    return state;
  }
  friend bool operator==(const toy_state&, const toy_state&) = default;
};

/// What the engine gives one plane of a layer for a token.
inline std::vector<float> toy_row(int layer, int plane, kvcache::token_id token, int position, int width) {
  return noise(static_cast<std::size_t>(width), mix(mix(mix(mix(1, layer), plane), token), position));
}

/// Runs one batch through one pool. Word k of a layer's recurrent state is the sum times an odd number of its own, and
/// its convolution repeats the inputs, so a row that strays or overlaps another is noticed.
class toy_step {
 public:
  /// `rows` has the tokens of each of the plan's rows.
  toy_step(any_device& device, const kvcache::step_plan& plan, const kvcache::batch_view& batch,
           const std::vector<tokens>& rows)
      : device_(device), plan_(plan), batch_(batch), rows_(rows) {}

  /// Returns each row's state as the pool then holds it, which must be the same in all layers.
  std::vector<toy_state> run(const kvcache::detail::any_pool::view_type& view) {
    std::vector<toy_state> states;
    for (int index = 0; index < view.layers(); ++index) {
      const kvcache::any_layer layer = view.layer(index);
      if (layer.has_keys() && !layer.is_shared) {
        kvcache::write(device_.context(), layer, batch_, plane(layer, 0, layer.kv_heads * layer.first_width),
                       plane(layer, 1, layer.kv_heads * layer.second_width));
      }
      if (layer.index_keys.width > 0)
        kvcache::write_index(device_.context(), layer, batch_, plane(layer, 2, layer.index_keys.width));
      if (layer.recurrent.empty()) continue;
      recur(layer);
      if (states.empty()) states = read(layer);
    }
    for (int index = 0; index < view.layers(); ++index) {
      if (!view.layer(index).recurrent.empty()) REQUIRE(read(view.layer(index)) == states);
    }
    return states;
  }

 private:
  using words = std::vector<std::uint32_t>;

  std::span<float> plane(const kvcache::any_layer& layer, int number, int width) {
    std::vector<float> all;
    for (std::size_t at = 0; const tokens& row : rows_) {
      for (const kvcache::token_id token : row) {
        const std::vector<float> values = toy_row(layer.index, number, token, plan_.positions.at(at++), width);
        all.insert(all.end(), values.begin(), values.end());
      }
    }
    return device_.upload(all);
  }

  [[nodiscard]] static words encode(const kvcache::any_state& shape, const std::vector<toy_state>& states) {
    words all;
    for (const toy_state& state : states) {
      for (std::uint32_t k = 0; k < shape.bytes() / 4; ++k) {
        const std::uint32_t factor = 1 + 2 * k * static_cast<std::uint32_t>(shape.layer + 1);
        all.push_back(shape.is_convolution ? state.inputs[k % 3] : state.sum * factor);
      }
    }
    return all;
  }

  words read(const kvcache::any_state& shape) {
    const auto dense = device_.upload(words(rows_.size() * static_cast<std::size_t>(shape.bytes() / 4), 0xDEAD));
    kvcache::read_state(device_.context(), shape, batch_, std::as_writable_bytes(dense));
    return device_.download(dense);
  }

  std::vector<toy_state> read(const kvcache::any_layer& layer) {
    const words sums = read(layer.recurrent);
    const words inputs = read(layer.convolution);
    std::vector<toy_state> states;
    for (std::size_t row = 0; row < rows_.size(); ++row) {
      const std::uint32_t* last = &inputs[row * inputs.size() / rows_.size()];
      states.push_back({sums[row * sums.size() / rows_.size()], {last[0], last[1], last[2]}});
    }
    REQUIRE((sums == encode(layer.recurrent, states) && inputs == encode(layer.convolution, states)));
    return states;
  }

  /// The token of its row that a token follows, or −1.
  [[nodiscard]] int parent_of(const kvcache::batch_row& row, int token) const {
    const int root = row.tokens - row.tree.count;
    if (token < root) return token - 1;
    const std::uint64_t ancestors = plan_.ancestors.at(static_cast<std::size_t>(row.tree.first + token - root));
    return root - 1 + static_cast<int>(std::bit_width(ancestors - std::bit_floor(ancestors)));
  }

  /// Like an engine that pads its rows to the longest, it offers a state for each of that row's tokens.
  void recur(const kvcache::any_layer& layer) {
    const std::vector<toy_state> before = read(layer);
    std::vector<std::vector<toy_state>> after(rows_.size());
    std::size_t longest = 0;
    for (std::size_t row = 0; row < rows_.size(); ++row) {
      for (int token = 0; const kvcache::token_id input : rows_[row]) {
        const int parent = parent_of(plan_.rows[row], token++);
        after[row].push_back((parent < 0 ? before[row] : after[row][static_cast<std::size_t>(parent)]).after(input));
      }
      longest = std::max(longest, after[row].size());
    }
    constexpr std::size_t most_offered = 8;  // no test has more drafts
    for (std::size_t back = 0; back < std::min(longest, most_offered); ++back) {
      std::vector<toy_state> offered;
      offered.reserve(after.size());
      for (const auto& row : after) offered.push_back(back < row.size() ? row[row.size() - 1 - back] : toy_state{999});
      for (const kvcache::any_state& shape : {layer.recurrent, layer.convolution}) {
        kvcache::write_state(device_.context(), shape, batch_, std::as_bytes(device_.upload(encode(shape, offered))),
                             static_cast<int>(back));
      }
    }
  }

  any_device& device_;
  const kvcache::step_plan& plan_;
  kvcache::batch_view batch_;
  const std::vector<tokens>& rows_;
};

/// A cache whose pool starts as NaN, unless the config has `pool_bytes`, with the toy engine.
class toy_engine {
 public:
  toy_engine(const std::string& storage, kvcache::cache_config config, std::size_t blocks = 128)
      : cache(device_pools(), policies_for(storage), with_memory(storage, std::move(config), blocks)) {}

  /// Runs the tokens that are reserved.
  std::vector<toy_state> run(const std::vector<tokens>& rows) {
    const kvcache::batch_view batch = cache.prepare(device->stream());
    REQUIRE(cache.plan().rows.size() == rows.size());
    return toy_step(*device, cache.plan(), batch, rows).run(cache.view());
  }

  /// Reserves, runs and commits them in one step.
  toy_state feed(kvcache::sequence_id id, const tokens& more) {
    REQUIRE(cache.reserve(id, more.size()));
    const std::vector<toy_state> states = run({more});
    cache.commit(id, more);
    return states.empty() ? toy_state() : states[0];
  }

  /// Feeds the rest of `all`, in the steps that the cache asks for.
  toy_state feed_up_to(kvcache::sequence_id id, const tokens& all, std::size_t most = 1000) {
    toy_state state;
    while (cache.length(id) < all.size()) {
      const auto rest = std::span(all).subspan(cache.length(id));
      const auto chunk = rest.first(cache.next_chunk(id, std::min(most, rest.size())));
      state = feed(id, {chunk.begin(), chunk.end()});
    }
    return state;
  }

  kvcache::sequence_id admit(const tokens& prompt) { return cache.admit(prompt, {.is_deferred = true}).value().id; }
  kvcache::sequence_id prefill(const tokens& prompt, std::size_t most = 1000) {
    const kvcache::sequence_id id = admit(prompt);
    feed_up_to(id, prompt, most);
    return id;
  }

  /// A layer's two planes, as `gather` gives them.
  std::array<std::vector<float>, 2> planes(kvcache::sequence_id id, int index, kvcache::position_range positions) {
    const kvcache::any_layer layer = cache.view().layer(index);
    const auto first = floats((positions.end - positions.begin) * layer.kv_heads * layer.first_width);
    const auto second = floats((positions.end - positions.begin) * layer.kv_heads * layer.second_width);
    kvcache::gather(device->context(), layer, id.index, positions, first, second);
    return {device->download(first), device->download(second)};
  }

  std::vector<float> entries(kvcache::sequence_id id, int index, kvcache::position_range wanted) {
    const kvcache::any_layer layer = cache.view().layer(index);
    const auto rows = floats((wanted.end - wanted.begin) * layer.index_keys.width);
    kvcache::gather_index(device->context(), layer, id.index, wanted, rows);
    return device->download(rows);
  }

  /// The summaries of a sequence's first `runs`, [run][KV head].
  std::vector<std::vector<std::byte>> summaries(kvcache::sequence_id id, int index, int runs) {
    const kvcache::any_layer layer = cache.view().layer(index);
    std::vector<std::vector<std::byte>> all;
    for (int run = 0; run < runs; ++run) {
      const kvcache::block_id block = cache.table(layer.group).entry(id.index, run * 16 / layer.block_size).block;
      for (int head = 0; head < layer.kv_heads; ++head) {
        all.push_back(device->download(std::span(layer.summaries.at(block, head, run % layer.summaries.runs),
                                                 static_cast<std::size_t>(layer.summaries.bytes))));
      }
    }
    return all;
  }

  [[nodiscard]] std::span<float> floats(int count) const {
    return device->upload(std::vector(static_cast<std::size_t>(count), NAN));
  }

  [[nodiscard]] static kvcache::cache_policies policies_for(const std::string& storage) {
    return {.storage = storage, .backend = device_pools().front().backend};
  }

  std::unique_ptr<any_device> device = make_any_device();
  kvcache::any_cache cache;

 private:
  [[nodiscard]] kvcache::cache_config with_memory(const std::string& storage, kvcache::cache_config config,
                                                  std::size_t blocks) const {
    config.limits.sequences = 4;
    const std::size_t block_bytes = kvcache::any_cache::block_bytes(device_pools(), policies_for(storage), config);
    if (config.pool_bytes == 0) config.memory = device->upload(std::vector(blocks * block_bytes, std::byte{0xFF}));
    return config;
  }
};

}  // namespace test
