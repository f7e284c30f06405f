#include "quality/reader.hpp"

#include <algorithm>
#include <kvcache/any_pool.hpp>
#include <kvcache/view/sizing.hpp>
#include <stdexcept>
#include <utility>

#include "any_cache/pools.hpp"
#include "formats/ggml_formats.hpp"
#include "formats/rotated.hpp"

namespace quality {
namespace {

std::vector<kvcache::pool_type> pools() {
  using kvcache::kv, kvcache::pool_type_of;
  std::vector<kvcache::pool_type> types = cpu_pools();
  types.push_back(pool_type_of<kv<kvcache::int8, kvcache::int4>>("int8-int4"));
  types.push_back(pool_type_of<kv<formats::q8_0>>("q8_0"));
  types.push_back(pool_type_of<kv<formats::q4_0>>("q4_0"));
  types.push_back(pool_type_of<kv<formats::rotated<formats::q8_0>>>("q8_0-rotated"));
  types.push_back(pool_type_of<kv<formats::rotated<formats::q4_0>>>("q4_0-rotated"));
  return types;
}

}  // namespace

std::vector<std::string> storage_names() {
  std::vector<std::string> names;
  for (const kvcache::pool_type& type : pools()) names.push_back(type.storage);
  return names;
}

reader::reader(const llm::llama_config& model, kvcache::cpu_context& cpu, const contender& chosen, std::size_t tokens)
    : cpu_(cpu),
      shape_(model.attention),
      reading_{.share = static_cast<float>(chosen.read_share.value_or(1))},
      is_budget_(chosen.eviction.is_budget()) {
  const kvcache::cache_policies names = chosen.eviction.with(chosen.storage, "cpu", model.longest_context);
  kvcache::cache_config config{.model = model.attention,
                               .block_size = chosen.eviction.block_size_for(chosen.storage, true),
                               .limits = {.sequences = 2},
                               .reading = reading_};
  if (chosen.eviction.streams()) config.limits.rewind = 0;
  // Twice what the sequence needs leaves room for a digression.
  std::size_t blocks = 4 * static_cast<std::size_t>(model.attention.layers);
  for (bool fitted = false; !fitted; blocks *= 2) {
    fitted = cache_ && cache_->fits(tokens, chosen.chunk());
    config.pool_bytes = blocks * kvcache::any_cache::block_bytes(pools(), names, config);
    cache_ = std::make_unique<kvcache::any_cache>(pools(), names, config);
  }
  current_ = cache_->admit({}).value().id;
}

const kvcache::step_plan& reader::prepare(std::size_t tokens) {
  if (!cache_->reserve(current_, tokens)) throw std::logic_error("the pool is too small");
  batch_ = cache_->prepare();
  if (is_budget_) note_peak();
  return cache_->plan();
}

void reader::write(int layer, const llm::attention_tensors& tensors) {
  kvcache::write(cpu_, cache_->view().layer(layer), batch_, tensors.keys, tensors.values);
}

void reader::attend(int layer, const llm::attention_tensors& tensors) {
  write(layer, tensors);
  kvcache::attend(cpu_, cache_->view().layer(layer), batch_, tensors.queries, tensors.output,
                  {.sink_queries = tensors.sink_queries});
}

void reader::commit(token_span ids) {
  cache_->commit(current_, ids);
  if (parent_ || !cache_->reserve(current_, 1)) return;
  note_peak();
  cache_->truncate(current_, cache_->length(current_));
}

std::size_t reader::read_bytes() const {
  const std::size_t tokens = cache_->length(current_);
  const double share = std::clamp<double>(reading_.min_tokens / static_cast<double>(tokens), reading_.share, 1);
  if (share == 1) return held_bytes();
  // Summaries are the same in every format.
  return static_cast<std::size_t>(share * static_cast<double>(held_bytes())) +
         kvcache::size_of_context<kvcache::kv<kvcache::f16>>(shape_, tokens, {.reading = reading_}).summary_bytes;
}

void reader::digress() { parent_ = std::exchange(current_, cache_->fork(current_).value()); }
void reader::resume() { cache_->release(std::exchange(current_, std::exchange(parent_, {}).value())); }
void reader::note_peak() { peak_bytes_ = std::max(peak_bytes_, held_bytes()); }

}  // namespace quality
