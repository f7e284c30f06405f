#include <kvcache/tier/cuda.cuh>
#include <kvcache/tiers.hpp>

#include "cuda/engine.cuh"

namespace test::transfer_cases {
namespace {

using namespace small_engine;

const kvcache::sequence_owner owner{.identity = {.model = "test"}};

kvcache::sequence_id start(engine& gpu, const tokens& prompt) {
  const kvcache::admission admitted = gpu.cache.admit(prompt).value();
  gpu.run_layers(gpu.prepare(gpu.cache));
  gpu.cache.commit(admitted.id, std::span(prompt).subspan(admitted.cached_tokens));
  return admitted.id;
}

TEST_CASE("a block is stored only after the kernel that writes it, and loaded only after those that used its place") {
  engine gpu;
  kvcache::tiers tiers(gpu.cache, {.identity = owner.identity, .timeout = std::chrono::minutes(1)});
  tiers.add(kvcache::host_store({.bytes = 1 << 20, .memory = kvcache::pinned_bytes(1 << 20)}));
  gpu.cache.release(start(gpu, run_of(33)));  // and its kernels may still be running
  tiers.store(run_of(33));
  tiers.wait();
  const auto last_token = [&] {
    REQUIRE(gpu.cache.probe(run_of(33)) == 32);
    gpu.cache.release(start(gpu, run_of(33)));
    const std::vector<float> all = gpu.download(gpu.outputs);
    return std::vector(all.begin(), all.begin() + query_size);
  };
  const std::vector<float> expected = last_token();

  const kvcache::sequence_id filler = gpu.cache.admit({}).value().id;
  while (gpu.cache.reserve(filler, 16)) {
  }
  gpu.cache.release(filler);
  const kvcache::sequence_id cancelled = gpu.cache.admit(run_of(48, 500)).value().id;
  gpu.inputs = gpu.inputs.subspan(64);
  gpu.run_layers(gpu.prepare(gpu.cache));
  gpu.inputs = {gpu.inputs.data() - 64, gpu.inputs.size() + 64};
  gpu.cache.release(cancelled);

  const kvcache::prefix_load load = tiers.fetch(run_of(33));
  tiers.wait();
  CHECK(last_token() == expected);
}

TEST_CASE("a pool for each layer gives the outputs of one cache") {
  using pool = kvcache::kv_pool<kvcache::kv<kvcache::f16>, kvcache::cuda_backend>;
  engine gpu;
  start(gpu, run_of(45));
  kvcache::manager<> driver(pool::manager_config_for({model, 1 << 20}));
  pool stages[] = {pool(driver, {0, 1}), pool(driver, {1, 1})};
  REQUIRE(driver.admit(run_of(45)));
  const kvcache::step_plan& plan = driver.prepare();
  const std::span<float> outputs = gpu.upload(std::vector<float>(gpu.outputs.size()));
  for (std::size_t stage = 0; stage < 2; ++stage) {
    const kvcache::batch_view batch = stages[stage].apply(plan, gpu.context.stream());
    const auto layer = stages[stage].view().layer(0);
    kvcache::write(gpu.context, layer, batch, gpu.inputs.subspan(64), gpu.inputs.subspan(128));
    kvcache::attend(gpu.context, layer, batch, gpu.inputs, outputs.subspan(stage * max_tokens * query_size));
  }
  CHECK(gpu.download(outputs) == gpu.download(gpu.outputs));
}

TEST_CASE("what a GPU saved, a CPU restores and saves as the same bytes") {
  engine gpu;
  const std::vector<std::byte> saved = save_sequence(gpu.cache, start(gpu, run_of(45)), owner);
  kvcache::cache<kvcache::kv<kvcache::f16>> on_cpu({.model = model, .pool_bytes = 1 << 20});
  const kvcache::sequence_id id = restore_sequence(on_cpu, saved, owner).value();
  on_cpu.prepare();
  const auto layer = on_cpu.view().layer(0);
  CHECK(layer.key(layer.find(id.index, 40), 1, 5) ==
        static_cast<float>(gpu.download(gpu.inputs).at(64 + 40 * 128 + 64 + 5)));
  CHECK(save_sequence(on_cpu, id, owner) == saved);
  CHECK(save_sequence(gpu.cache, restore_sequence(gpu.cache, saved, owner).value(), owner) == saved);
}

}  // namespace
}  // namespace test::transfer_cases
