// The manager, the policies and the thread pool. With an argument, it misuses them instead.

// clang-format off
#include "platforms/windows_first.hpp"
// clang-format on

#include <bit>
#include <cmath>
#include <kvcache/conformance.hpp>
#include <kvcache/kvcache.hpp>
#include <string_view>

#include "platforms/expect.hpp"

namespace {

using namespace kvcache;
using test::counting;
using test::expect;

/// Hidden from the optimizer, which under -ffast-math may assume that there is none.
template <class Float, class Bits>
Float not_a_number() {
  const volatile Bits bits = ~Bits{0};
  return std::bit_cast<Float>(Bits{bits});
}

/// Has no opinion of the second block.
struct undecided {
  static bool watches_attention() noexcept { return false; }
  static double worth(const held_block& block) noexcept {
    return block.position == 16 ? not_a_number<double, std::uint64_t>() : -block.position;
  }
};

/// Keys are 0 and each value is its position, so a query yields the mean of the positions that it sees.
template <class Eviction = lru>
struct engine {
  static constexpr std::size_t width = 32;

  cache<kv<f16>, Eviction> held;
  cpu_context cpu{3};

  explicit engine(Eviction eviction = {}, const std::vector<int>& windows = {})
      : held({.model = {.layers = 2, .query_heads = 1, .kv_heads = 1, .head_size = width, .windows = windows},
              .pool_bytes = 1 << 20},
             std::move(eviction)) {}

  /// Runs and commits what the sequence has reserved. Returns the last token's result in each layer.
  std::vector<float> step(sequence_id id, const attend_options& options = {}) {
    const batch_view batch = held.prepare();
    std::vector<float> values;
    for (const auto position : batch.positions) values.insert(values.end(), width, static_cast<float>(position));
    const std::vector<float> zeros(values.size());
    std::vector<float> output(values.size());
    std::vector<float> results;
    for (const int layer : {0, 1}) {
      write(cpu, held.view().layer(layer), batch, zeros, values);
      attend(cpu, held.view().layer(layer), batch, zeros, output, options);
      results.push_back(output.back());
    }
    held.commit(id, counting(values.size() / width, static_cast<std::int32_t>(held.length(id))));
    return results;
  }

  sequence_id admit(std::size_t tokens) { return held.admit(counting(tokens)).value().id; }
};

bool is_near(float found, float expected) { return std::abs(found - expected) < 1e-2F; }

void check_policies() {
  conformance::check_allocator<free_list>();
  conformance::check_allocator<lowest_first>();
  conformance::check_table<flat_table>();
  conformance::check_table<paged_table>();
  conformance::check_eviction<adaptive>();
  conformance::check_format<bf16>(0x1p-9F);
  conformance::check_format<int8>(0.57F / 127);
  conformance::check_backend<cpu_backend>();
}

void check_sizing() {
  const model_shape model{.layers = 80, .query_heads = 64, .kv_heads = 8, .head_size = 128};
  expect(size_of_context<kv<f16>>(model, 128'000).bytes == 41'943'040'000, "a size can exceed 32 bits");
}

void check_reuse() {
  engine subject(lru(), {0, 40});
  const sequence_id first = subject.admit(300);
  const std::vector<float> prompt = subject.step(first);
  expect(is_near(prompt[0], 149.5F) && is_near(prompt[1], 279.5F), "a query sees the prompt, or its window");

  const sequence_id child = subject.held.fork(first).value();
  expect(subject.held.reserve(child, 1), "a fork has room");
  expect(is_near(subject.step(child)[0], 150), "a fork sees its parent's tokens");
  subject.held.release(child);
  subject.held.release(first);

  const admission again = subject.held.admit(counting(310)).value();
  expect(again.cached_tokens >= 288, "a prefix is reused");
  expect(is_near(subject.step(again.id)[1], 289.5F), "a reused prefix holds its values");
}

void check_budget() {
  using policy = budget<undecided>;
  engine subject(policy({.tokens = 96, .sinks = 4, .recent = 4}));
  const sequence_id id = subject.admit(112);
  subject.step(id);
  expect(subject.held.reserve(id, 1), "a budget has room");
  subject.held.prepare();
  const auto layer = subject.held.view().layer(0);
  expect(!layer.find(id.index, 16).is_held() && layer.find(id.index, 32).is_held(), "a block worth NaN goes first");
}

void misuse(std::string_view how) {
  engine subject;
  if (how == "scale") subject.step(subject.admit(1), {.scale = not_a_number<float, std::uint32_t>()});
  if (how == "threads") const thread_pool pool(-1);
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1) {
#ifdef __cpp_exceptions
    try {
      misuse(arguments[1]);
    } catch (const usage_error& error) {
      std::cerr << "usage_error: " << error.what() << '\n';
    }
#else
    misuse(arguments[1]);
#endif
    return 0;
  }
  check_policies();
  check_sizing();
  check_reuse();
  check_budget();
}
