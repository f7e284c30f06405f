#include "quality/reader.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "formats/ggml_formats.hpp"
#include "formats/rotated.hpp"
#include "policies/by_name.hpp"
#include "policies/cpu_attention.hpp"

namespace quality {
namespace {

void with_storage(const std::string& name, const auto& use) {
  using kvcache::kv;
  policies::with_storage(name, use);
  if (name == "int8-int4") use(kv<kvcache::int8, kvcache::int4>());
  if (name == "q8_0") use(kv<formats::q8_0>());
  if (name == "q4_0") use(kv<formats::q4_0>());
  if (name == "q8_0-rotated") use(kv<formats::rotated<formats::q8_0>>());
  if (name == "q4_0-rotated") use(kv<formats::rotated<formats::q4_0>>());
}

template <class Storage, class Eviction>
class cache_reader final : public reader {
  using cache_type = kvcache::cache<Storage, Eviction>;

 public:
  cache_reader(const kvcache::model_shape& model, kvcache::cpu_context& cpu, const auto& make_eviction,
               const contender& chosen, std::size_t tokens)
      : cpu_(cpu), is_budget_(chosen.eviction.is_budget()) {
    kvcache::cache_config config{
        .model = model, .block_size = chosen.eviction.block_size_for(chosen.storage, true), .limits = {.sequences = 2}};
    if (chosen.eviction.streams()) config.limits.rewind = 0;
    // Twice what the sequence needs leaves room for a digression.
    std::size_t blocks = 4 * static_cast<std::size_t>(model.layers);
    for (bool fitted = false; !fitted; blocks *= 2) {
      fitted = cache_ && cache_->fits(tokens, chosen.chunk());
      config.pool_bytes = blocks * cache_type::block_bytes(config, make_eviction());
      cache_ = std::make_unique<cache_type>(config, make_eviction());
    }
    current_ = cache_->admit({}).value().id;
  }

  const kvcache::step_plan& prepare(std::size_t tokens) override {
    if (!cache_->reserve(current_, tokens)) throw std::logic_error("the pool is too small");
    batch_ = cache_->prepare();
    if (is_budget_) note_peak();
    return cache_->plan();
  }

  void attend(int layer, const llm::attention_tensors& tensors) override {
    policies::cpu_kernels<Storage>::run(cpu_, cache_->view().layer(layer), batch_, tensors);
  }

  void commit(token_span ids) override {
    cache_->commit(current_, ids);
    if (parent_ || !cache_->reserve(current_, 1)) return;
    note_peak();
    cache_->truncate(current_, cache_->length(current_));
  }

  void digress() override { parent_ = std::exchange(current_, cache_->fork(current_).value()); }
  void resume() override { cache_->release(std::exchange(current_, std::exchange(parent_, {}).value())); }

  [[nodiscard]] std::size_t held_bytes() const override {
    return cache_->statistics().used_blocks * cache_->block_bytes();
  }
  [[nodiscard]] std::size_t peak_bytes() const override { return peak_bytes_; }

 private:
  void note_peak() { peak_bytes_ = std::max(peak_bytes_, held_bytes()); }

  kvcache::cpu_context& cpu_;
  bool is_budget_;
  std::unique_ptr<cache_type> cache_;
  kvcache::sequence_id current_;
  std::optional<kvcache::sequence_id> parent_;
  kvcache::batch_view batch_;
  std::size_t peak_bytes_ = 0;
};

}  // namespace

std::vector<std::string> storage_names() {
  std::vector<std::string> names = policies::storage_names;
  names.insert(names.end(), {"int8-int4", "q8_0", "q4_0", "q8_0-rotated", "q4_0-rotated"});
  return names;
}

std::unique_ptr<reader> make_reader(const llm::llama_config& model, kvcache::cpu_context& cpu, const contender& chosen,
                                    std::size_t tokens) {
  // With one sequence nothing is ever reclaimed, so any order is as a window that never ends.
  const policies::eviction_choice endless{.name = "window", .budget = 1'000'000'000};
  const policies::eviction_choice& eviction = chosen.eviction.streams() ? chosen.eviction : endless;
  std::unique_ptr<reader> made;
  with_storage(chosen.storage, [&]<class Storage>(Storage) {
    const auto make = [&](const auto& policy) {
      made = std::make_unique<cache_reader<Storage, decltype(policy())>>(model.attention, cpu, policy, chosen, tokens);
    };
    if (eviction.is_budget()) {
      make([&] { return policies::budget_of(eviction, model.longest_context); });
    } else {
      make([&] { return kvcache::sink_window<>(eviction.retention()); });
    }
  });
  return made;
}

}  // namespace quality
