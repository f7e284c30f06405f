#include <kvcache/kvcache.hpp>

#include "support/checks.hpp"
#include "support/reference.hpp"

namespace test {
namespace {

TEST_CASE("attend asks the disk for all that it reads, and for little else") {
  using kvcache::block_layout;
  const block_layout layout = GENERATE(block_layout::native, block_layout::token_major, block_layout::joined_rows);
  const float share = GENERATE(1.0F, 0.25F);
  constexpr std::size_t length = 2048;
  std::vector<kvcache::half> arena(std::size_t{1} << 19U);
  const std::span pool = std::as_writable_bytes(std::span(arena));
  kvcache::cache<kvcache::kv<kvcache::f16>> cache(
      {.model = {.layers = 2, .query_heads = 2, .kv_heads = 2, .head_size = 16},
       .memory = pool,
       .layout = layout,
       .reading = {.share = share}});
  kvcache::cpu_context cpu(2);
  const auto layer = cache.view().layer(1);
  const std::vector<float> keys = noise(length * 32, 1);
  const kvcache::sequence_id id = cache.admit(run_of(length)).value().id;
  kvcache::write(cpu, layer, cache.prepare(), keys, keys);
  REQUIRE(cache.reserve(id, 1));
  kvcache::batch_view batch = cache.prepare();
  kvcache::write(cpu, layer, batch, keys, keys);
  batch.paged_from = 0;
  const std::vector<float> queries = noise(32, 2);
  std::vector<float> expected(32);
  kvcache::attend(cpu, layer, batch, queries, expected);

  // Keep what was asked for, and make the rest NaN.
  std::vector<std::byte> kept(pool.size(), std::byte{0xFF});
  std::size_t asked = 0;
  kvcache::detail::cpu::for_each_paged(layer.table, kvcache::detail::cpu::sections_of(layer), batch,
                                       schedule_of(cpu).lists(), 16, [&](const std::byte* first, std::size_t bytes) {
                                         std::copy_n(first, bytes, kept.begin() + (first - pool.data()));
                                         asked += bytes;
                                       });
  std::copy(kept.begin(), kept.end(), pool.begin());
  std::vector<float> output(32);
  kvcache::attend(cpu, layer, batch, queries, output);
  CHECK(output == expected);
  const float rows_shared = layout == block_layout::token_major && share < 1 ? 2 : 1;  // by two heads' lists
  CHECK(static_cast<float>(asked) <= 1.1F * share * rows_shared * length * 32 * 2 * sizeof(kvcache::half));
}

}  // namespace
}  // namespace test
