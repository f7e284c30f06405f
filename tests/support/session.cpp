#include "support/session.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace test {
namespace {

std::span<const float> part(const std::vector<float>& values, std::int64_t index, int width) {
  return std::span(values).subspan(static_cast<std::size_t>(index * width), static_cast<std::size_t>(width));
}

void add_to(std::vector<float>& values, std::span<const float> more) {
  values.insert(values.end(), more.begin(), more.end());
}

}  // namespace

void test_mask::fill(const std::vector<kvcache::batch_row>& rows) {
  if (!rule) return;
  std::int64_t count = 0;
  for (const kvcache::batch_row& row : rows) {
    count = std::max<std::int64_t>(count, row.first_token + row.tokens);
    keys = std::max(keys, row.length);
  }
  strides = {.token = std::int64_t{heads} * keys, .head = keys};
  if (is_strided) strides = {.token = keys + 3, .head = count * (keys + 3) + 1};
  values.assign(index(static_cast<int>(count) - 1, heads - 1, keys), NAN);
  for (const kvcache::batch_row& row : rows) {
    for (int query = 0; query < row.tokens * heads; ++query) {
      const int token = query / heads;
      for (int key = 0; key < row.length; ++key) {
        values[index(row.first_token + token, query % heads, key)] =
            rule({row.table_row, row.length - row.tokens + token, query % heads, key});
      }
    }
  }
  values = as_stored(values, type);
}

void test_lists::fill(const std::vector<kvcache::batch_row>& rows, int query_heads) {
  if (!rule) return;
  group_size = query_heads / heads;
  indices.clear();
  for (const kvcache::batch_row& row : rows) {
    for (int list = 0; list < row.tokens * heads; ++list) {
      for (int entry = 0; entry < count; ++entry)
        indices.push_back(rule({row.table_row, row.length - row.tokens + list / heads, list % heads, entry}));
    }
  }
}

bool test_lists::allows(int token, int query_head, int key) const {
  if (indices.empty()) return true;
  const auto list = indices.begin() + std::ptrdiff_t{token * heads + query_head / group_size} * count;
  return std::find(list, list + count, key / run_tokens) != list + count;
}

std::vector<int> session::history::path_to(int position) const {
  const auto first_draft = static_cast<int>(ids.size() - parents.size());
  std::vector<int> path = run_of(std::min(position + 1, first_draft));
  for (int draft = position - first_draft; draft >= 0; draft = parents.at(static_cast<std::size_t>(draft)))
    path.insert(path.begin() + first_draft, first_draft + draft);
  return path;
}

session::session(cache_spec spec, variant way)
    : spec_(std::move(spec)), way_(std::move(way)), cache_(make_cache(spec_, way_)) {
  const kvcache::model_shape& model = spec_.model;
  std::vector<kvcache::layer_spec> specs = model.layer_specs;
  while (std::ssize(specs) < model.layers) {
    const int window = model.windows.empty() ? 0 : model.windows[specs.size() % model.windows.size()];
    specs.push_back({model.query_heads, model.kv_heads, model.head_size, model.value_size});
    if (window != 0) specs.back().keeps = kvcache::keep_window{window};
  }
  for (kvcache::layer_spec& layer : specs) {
    if (layer.value_size == 0) layer.value_size = layer.head_size;
    const bool is_latent = spec_.storage.is_latent;
    layers_.push_back({layer, layer.keys_from >= 0 ? layer.keys_from : static_cast<int>(layers_.size()),
                       is_latent ? layer.value_size : layer.head_size,
                       is_latent ? layer.head_size - layer.value_size : layer.value_size});
  }
}

void session::adopt(kvcache::sequence_id id, const tokens& ids) {
  sequences_[id.index] = {};
  extend(id, ids);
}

kvcache::admission session::admit(const tokens& prompt, const kvcache::request_options& request) {
  const kvcache::admission admitted = cache_->admit(prompt, request).value();
  adopt(admitted.id, prompt);
  return admitted;
}

void session::append(kvcache::sequence_id id, const tokens& more) {
  REQUIRE(cache_->reserve(id, more.size()));
  extend(id, more);
}

void session::append_tree(kvcache::sequence_id id, const std::vector<std::int32_t>& parents) {
  REQUIRE(cache_->reserve_drafts(id, parents));
  history& sequence = sequences_.at(id.index);
  const auto first = std::ssize(sequence.ids);
  for (const std::int32_t parent : parents) {
    sequence.ids.push_back(static_cast<kvcache::token_id>(sequence.ids.size()));
    sequence.seeds.push_back(mix(sequence.seeds.at(static_cast<std::size_t>(first + parent)), sequence.ids.back()));
  }
  sequence.parents = parents;
}

void session::accept(kvcache::sequence_id id, const std::vector<std::int32_t>& path) {
  cache_->accept(id, path);
  history& sequence = sequences_.at(id.index);
  const std::size_t first = sequence.ids.size() - std::exchange(sequence.parents, {}).size();
  tokens kept;
  for (const std::int32_t draft : path) kept.push_back(sequence.ids.at(first + static_cast<std::size_t>(draft)));
  sequence.ids.resize(first);
  sequence.seeds.resize(first);
  extend(id, kept);
  cache_->commit(id, kept);
}

kvcache::sequence_id session::fork(kvcache::sequence_id parent) {
  const kvcache::sequence_id child = cache_->fork(parent);
  sequences_[child.index] = sequences_.at(parent.index);
  return child;
}

std::size_t session::truncate(kvcache::sequence_id id, std::size_t length) {
  length = cache_->truncate(id, length);
  sequences_.at(id.index).ids.resize(length);
  sequences_.at(id.index).seeds.resize(length);
  return length;
}

std::vector<float> session::step() {
  const kvcache::step_plan& plan = cache_->prepare();
  attend_result result;
  std::vector<double> expected_mass(static_cast<std::size_t>(plan.masses));
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    write(plan, layer);
    const attend_request request = made_queries(plan, layer);
    result = cache_->attend(layer, request);
    for (const kvcache::batch_row& row : plan.rows) check(row, layer, request, result, expected_mass);
  }
  block_mass = result.block_mass;
  if (spec_.budget) REQUIRE(error_of(block_mass, expected_mass) < way_.tolerance(spec_.storage));
  cache_->observe();
  commit(plan);
  return result.output;
}

void session::fill() {
  const kvcache::step_plan& plan = cache_->prepare();
  for (int layer = 0; layer < std::ssize(layers_); ++layer) write(plan, layer);
  commit(plan);
}

planes session::stored(kvcache::sequence_id id, int layer, kvcache::position_range positions) const {
  const auto last = static_cast<int>(length(id)) - 1;
  return stored(id.index, layer, positions, last - last % cache_->block_size());
}

planes session::stored(int row, int layer, kvcache::position_range positions, int first_staged) const {
  const storage_kind& storage = spec_.storage;
  const bool stages = is_staged(storage.keys());
  const int block_size = cache_->block_size();
  const int begin = positions.begin - positions.begin % block_size;
  const int end =
      std::max(positions.end, std::min(first_staged, positions.end + block_size - 1) / block_size * block_size);
  const layer_shape& shape = shape_of(layer);
  const int heads = shape.kv_heads;

  planes result;
  for (int position = begin; position < end; ++position) {
    const planes raw = made_planes(row, position, layer);
    for (int head = 0; head < heads; ++head) {
      add_to(result.first, as_stored(part(raw.first, head, shape.first_width),
                                     stages && !storage.is_latent ? number::f16 : storage.first));
      add_to(result.second, as_stored(part(raw.second, head, shape.second_width),
                                      stages && storage.is_latent ? number::f16 : storage.second));
    }
  }
  if (stages) {
    seal(storage.is_latent ? result.second : result.first, std::min(first_staged, end) - begin, block_size,
         heads * (storage.is_latent ? shape.second_width : shape.first_width), storage.keys());
  }
  const auto cut = [&](const std::vector<float>& values, std::ptrdiff_t width) {
    return std::vector(values.begin() + (positions.begin - begin) * width * heads,
                       values.begin() + (positions.end - begin) * width * heads);
  };
  return {cut(result.first, shape.first_width), cut(result.second, shape.second_width)};
}

void session::extend(kvcache::sequence_id id, const tokens& more) {
  history& sequence = sequences_.at(id.index);
  for (const kvcache::token_id token : more) {
    sequence.ids.push_back(token);
    sequence.seeds.push_back(mix(sequence.seeds.empty() ? 0 : sequence.seeds.back(), token));
  }
}

std::vector<float> session::made(int row, int position, int layer, int tensor, int count) const {
  const std::uint64_t seed = mix(sequences_.at(row).seeds.at(static_cast<std::size_t>(position)), 4 * layer + tensor);
  return as_stored(noise(static_cast<std::size_t>(count), seed), way_.inputs);
}

planes session::made_planes(int row, int position, int layer) const {
  const layer_shape& shape = shape_of(layer);
  const int heads = shape.kv_heads;
  return {made(row, position, shape.owner, 0, heads * shape.first_width),
          made(row, position, shape.owner, 1, heads * shape.second_width)};
}

/// A sink query differs from its query exactly where a rotated one would.
attend_request session::made_queries(const kvcache::step_plan& plan, int layer) const {
  attend_request request = options;
  request.mask.fill(plan.rows);
  request.chosen.fill(plan.rows, shape_of(layer).query_heads);
  const int count = shape_of(layer).query_heads * shape_of(layer).head_size;
  const auto [sinks, window] = spec_.retention;
  for (const kvcache::batch_row& row : plan.rows) {
    for (int position = row.length - row.tokens; position < row.length; ++position) {
      add_to(request.queries, made(row.table_row, position, layer, 2, count));
      if (!request.images.empty()) request.mask_positions.push_back(request.mask_position(position));
      if (window == 0) continue;
      const bool is_rotated = std::ssize(sequences_.at(row.table_row).path_to(position)) > sinks + window;
      add_to(request.sink_queries, made(row.table_row, position, layer, is_rotated ? 3 : 2, count));
    }
  }
  return request;
}

void session::write(const kvcache::step_plan& plan, int layer) {
  if (shape_of(layer).owner != layer) return;
  planes values;
  for (const kvcache::batch_row& row : plan.rows) {
    for (int position = row.length - row.tokens; position < row.length; ++position) {
      const planes token = made_planes(row.table_row, position, layer);
      add_to(values.first, token.first);
      add_to(values.second, token.second);
    }
  }
  cache_->write(layer, values);
}

std::vector<std::pair<int, int>> session::keys_for(const kvcache::batch_row& row, int position, int layer) const {
  const auto [layer_window, layer_chunk] = shape_of(layer).keeps.span();
  const auto [sinks, window] = spec_.retention;
  const int window_end = options.is_causal ? position : row.length - 1;
  const std::vector<int> path = sequences_.at(row.table_row).path_to(window_end);
  std::vector<std::pair<int, int>> seen;
  for (const int depth : seen_by(static_cast<int>(path.size()) - 1, layer_window, sinks, window, layer_chunk))
    seen.emplace_back(path.at(static_cast<std::size_t>(depth)), depth);
  for (int key = window_end + 1; key <= options.mask_position(position); ++key) seen.emplace_back(key, key);
  return seen;
}

void session::check(const kvcache::batch_row& row, int layer, const attend_request& request,
                    const attend_result& result, std::vector<double>& expected_mass) const {
  const layer_shape& shape = shape_of(layer);
  const std::vector<int> starts = cache_->held(layer, row.table_row);
  const auto entry_of = [&](int key) {
    return std::find(starts.begin(), starts.end(), key - key % cache_->block_size()) - starts.begin();
  };
  const auto sink_logit_of = [&](int head) {
    return request.sink_logits.empty() ? nullptr : request.sink_logits.data() + head;
  };
  const auto [sinks, window] = spec_.retention;
  planes held;
  int first_staged = -1;
  std::vector<float> keys;
  const std::vector<float>& values = spec_.storage.is_latent ? held.first : held.second;

  for (int token = 0; token < row.tokens; ++token) {
    const int position = row.length - row.tokens + token;
    const int last = request.is_causal ? request.mask_position(position) : row.length - 1;
    const int own_block = is_staged(spec_.storage.keys()) ? last - last % cache_->block_size() : 0;
    if (std::exchange(first_staged, own_block) != own_block) {
      held = stored(row.table_row, layer, {0, row.length}, first_staged);
      keys.clear();
      for (int index = 0; index < row.length * shape.kv_heads; ++index) {
        add_to(keys, part(held.first, index, shape.first_width));
        if (spec_.storage.is_latent) add_to(keys, part(held.second, index, shape.second_width));
      }
    }
    const int depth = static_cast<int>(sequences_.at(row.table_row).path_to(position).size()) - 1;
    auto seen = keys_for(row, position, layer);
    if (spec_.budget) std::erase_if(seen, [&](auto key) { return entry_of(key.first) == std::ssize(starts); });
    const int observed = token - (row.tokens - row.mass.tokens);
    std::vector<double> expected;
    double worst_log_sum_exp = 0;
    for (int head = 0; head < shape.query_heads; ++head) {
      const int query = (row.first_token + token) * shape.query_heads + head;
      reference_softmax softmax({request.scale, request.soft_cap, sink_logit_of(head)});
      for (const auto& [key, key_depth] : seen) {
        const int index = key * shape.kv_heads + head / (shape.query_heads / shape.kv_heads);
        const int distance = (key < sinks ? std::min(depth, sinks + window - 1) : depth) - key_depth;
        softmax.add(part(key < sinks ? request.sink_queries : request.queries, query, shape.head_size),
                    part(keys, index, shape.head_size), part(values, index, shape.value_size),
                    request.bias(row.first_token + token, head, key, distance));
      }
      const double log_sum_exp = softmax.finish(expected);
      for (std::size_t key = 0; observed >= 0 && key < seen.size(); ++key) {
        const auto index = row.mass.first + observed * row.mass.entries + entry_of(seen[key].first);
        expected_mass.at(static_cast<std::size_t>(index * std::ssize(layers_) + cache_->group(layer))) +=
            softmax.share(key, log_sum_exp) / shape.query_heads;
      }
      worst_log_sum_exp =
          std::max(worst_log_sum_exp, log_sum_exp_error(part(result.log_sum_exp, query, 1)[0], log_sum_exp));
    }
    CAPTURE(way_.name, spec_.storage.first, spec_.storage.second, layer, row.table_row, position);
    REQUIRE(error_of(part(result.output, row.first_token + token, shape.query_heads * shape.value_size), expected) <
            way_.tolerance(spec_.storage));
    REQUIRE(worst_log_sum_exp < way_.tolerance(spec_.storage));
  }
}

void session::commit(const kvcache::step_plan& plan) {
  for (std::size_t index = 0; index < plan.rows.size(); ++index) {
    const kvcache::batch_row& row = plan.rows[index];
    const history& sequence = sequences_.at(row.table_row);
    const auto fed = std::span(sequence.ids).last(static_cast<std::size_t>(row.tokens));
    cache_->commit(plan.sequences[index], fed.first(fed.size() - sequence.parents.size()));
  }
}

}  // namespace test
