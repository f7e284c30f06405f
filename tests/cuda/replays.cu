// Chosen keys, trees, encoders and selective reading in a graph. tests/kernels checks the direct calls against the
// reference, so here a replay is compared with those.

#include <array>

#include "cuda/engine.cuh"

namespace test::replay_cases {
namespace {

constexpr int max_rows = 4;
constexpr int max_tokens = 24;
constexpr std::size_t token_size = small_engine::query_size;

/// One layer, with an engine's fixed tensors. Every step has new inputs.
template <class Cache>
class stepper : public cuda_device {
 public:
  Cache cache;
  kvcache::attend_options options;
  bool reads_encoder = false;
  std::vector<float> all_outputs;

  explicit stepper(kvcache::selective_reading reading)
      : cache({.model = small_layer(), .pool_bytes = 1 << 19, .limits = {.sequences = 8}, .reading = reading}) {}

  void capture(int rows, int count) {
    graph_.emplace(stream(), [&] { run_layer(cache.padded_batch(rows, count)); });
  }

  /// Writes and commits a prompt, outside any graph.
  kvcache::sequence_id fill(const tokens& prompt, const kvcache::request_options& request = {}) {
    const auto id = cache.admit(prompt, request).value().id;
    const auto values = upload(converted<kvcache::half>(noise(prompt.size() * token_size, ++seed_)));
    kvcache::write(context, cache.view().layer(0), prepare(cache), values, values.subspan(values.size() / 2));
    cache.commit(id, prompt);
    return id;
  }

  void step() {
    const auto values = upload(converted<kvcache::half>(noise(inputs_.size(), ++seed_)));
    must(cudaMemcpyAsync(inputs_.data(), values.data(), values.size_bytes(), cudaMemcpyDefault, stream()));
    context.synchronize();
    const auto before = emulator::is_present() ? emulator::counted() : emulator::counts{};
    const kvcache::batch_view batch = prepare(cache);
    if (graph_) {
      graph_->replay();
    } else {
      run_layer(batch);
    }
    if (emulator::is_present() && !all_outputs.empty()) CHECK(emulator::counted() == before);
    const auto output = download(outputs_.first(cache.plan().positions.size() * token_size));
    all_outputs.insert(all_outputs.end(), output.begin(), output.end());
  }

  void step_and_commit() {
    step();
    for (std::size_t row = 0; row < cache.plan().rows.size(); ++row)
      cache.commit(cache.plan().sequences[row], run_of(cache.plan().rows[row].tokens, 5000));
  }

 private:
  void run_layer(const kvcache::batch_view& batch) {
    const auto layer = cache.view().layer(0);
    kvcache::write(context, layer, batch, inputs_.subspan(max_tokens * token_size),
                   inputs_.subspan(max_tokens * token_size * 3 / 2));
    kvcache::attend(context, layer, reads_encoder ? batch.cross() : batch, inputs_, outputs_, options);
  }

  std::span<kvcache::half> inputs_ = allocate<kvcache::half>(2 * max_tokens * token_size);
  std::span<float> outputs_ = poisoned(*this, max_tokens* token_size);
  std::optional<captured> graph_;
  std::uint64_t seed_ = 0;
};

/// Runs `serve` with direct calls, and again with a graph for up to `count` tokens, which is captured after `set_up`.
template <class Cache>
void check_replay(int count, const auto& set_up, const auto& serve, kvcache::selective_reading reading = {}) {
  const auto outputs = [&](bool is_replayed) {
    stepper<Cache> run(reading);
    set_up(run);
    if (is_replayed) run.capture(max_rows, count);
    serve(run);
    return run.all_outputs;
  };
  const std::vector<float> expected = outputs(false);
  CHECK(std::count(expected.begin(), expected.end(), 0.0F) < std::ssize(expected) / 2);
  CHECK(error_of(outputs(true), converted<double>(expected)) < 1e-3);
}

/// Sequences grow, fork and go, with up to `chunk` tokens in a row.
void serve_forks(auto& run, int chunk) {
  const auto first = run.fill(run_of(318));
  REQUIRE(run.cache.reserve(first, 1));
  run.step_and_commit();
  const auto second = run.cache.fork(first).value();
  REQUIRE((run.cache.admit(run_of(chunk, 1000)) && run.cache.reserve(second, static_cast<std::size_t>(chunk))));
  REQUIRE(run.cache.reserve(first, 1));
  run.step_and_commit();
  run.cache.release(first);
  run.step();  // an empty one
  REQUIRE(run.cache.reserve(second, 1));
  run.step_and_commit();
}

TEMPLATE_TEST_CASE("a captured step reads chosen keys", "", cuda_cache<kvcache::f16>, cuda_cache<kvcache::int4>) {
  const int run_tokens = GENERATE(1, 16);
  const int chunk = GENERATE(1, 6);
  constexpr int count = 12;
  std::vector<std::int32_t> indices(std::size_t{max_tokens} * 2 * count);
  for (int i = 0; std::int32_t& index : indices) {
    index = (i % count * 7 + i / count) * (i % count) % 23 * (16 / run_tokens);
    ++i;
  }
  check_replay<TestType>(
      chunk == 1 ? max_rows : max_tokens,
      [&](auto& run) { run.options.chosen = {run.upload(indices), count, 2, run_tokens}; },
      [&](auto& run) { serve_forks(run, chunk); });
}

TEMPLATE_TEST_CASE("a captured step reads selectively", "", cuda_cache<kvcache::f16>, cuda_cache<kvcache::int4>) {
  const int chunk = GENERATE(1, 10);
  check_replay<TestType>(
      chunk == 1 ? max_rows : max_tokens, [](auto& /*run*/) {}, [&](auto& run) { serve_forks(run, chunk); },
      {.share = 0.5F, .min_tokens = 16});
}

TEMPLATE_TEST_CASE("a captured step verifies a tree of drafts, or none", "", cuda_cache<kvcache::f16>,
                   cuda_cache<kvcache::int4>) {
  const bool has_alibi = GENERATE(false, true);
  check_replay<TestType>(
      max_tokens,
      [&](auto& run) {
        if (has_alibi) run.options.alibi_slopes = run.upload(std::vector{0.5F, 0.25F, 0.125F, 0.0625F});
      },
      [](auto& run) {
        const auto id = run.fill(run_of(60));
        const auto other = run.cache.admit(run_of(7, 1000)).value().id;
        REQUIRE(run.cache.reserve_drafts(id, std::vector{-1, -1, 0, 1, 1, 3, 2}));
        run.step();
        run.cache.accept(run.context, id, std::vector{1, 3, 5});
        run.cache.commit(id, run_of(3));
        run.cache.commit(other, run_of(7, 1000));
        REQUIRE(run.cache.reserve(id, 9));
        run.step_and_commit();
      });
}

TEST_CASE("a captured step reads encoders that are shorter than their decoders' rows") {
  check_replay<cuda_cache<kvcache::f16>>(
      max_tokens,
      [](auto& run) {
        run.reads_encoder = true;
        run.options.is_causal = false;
      },
      [](auto& run) {
        for (const int length : {3, 40}) {
          const std::array media{kvcache::media_range{0, length, "a recording"}};
          const auto encoder = run.fill(run_of(length, 100 * length), {.media = media, .is_encoder = true});
          const auto id = run.cache.admit(run_of(12, length)).value().id;
          run.cache.attach_encoder(id, encoder);
          run.step_and_commit();
          REQUIRE((run.cache.reserve(run.cache.fork(id).value(), 1) && run.cache.reserve(id, 1)));
          run.step_and_commit();
        }
      });
}

TEST_CASE("a graph for one token a row reports a tree that it is given") {
  stepper<cuda_cache<kvcache::f16>> run({});
  run.capture(max_rows, max_rows);
  REQUIRE(run.cache.reserve_drafts(run.fill(run_of(5)), std::vector{-1, -1}));
  CHECK_THROWS_WITH(run.step(), ContainsSubstring("tree is outside the batch's ancestors"));
}

}  // namespace
}  // namespace test::replay_cases
