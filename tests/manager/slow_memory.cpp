#include "manager/driving.hpp"
#include "support/allocations.hpp"

namespace test {
namespace {

using namespace kvcache;

manager_config two_regions(std::size_t fast, std::size_t slow, float share = 1) {
  manager_config config = pool_of(fast + slow);
  config.slow_blocks = slow;
  config.reading = {.share = share};
  return config;
}

/// The numbers of the sequence's blocks that are in fast memory.
std::vector<int> fast_blocks(const manager<>& pool, sequence_id id) {
  std::vector<int> found;
  for (int index = 0; index < pool.table().size(id.index); ++index) {
    if (std::cmp_less(index_of(pool.table().entry(id.index, index).block),
                      pool.config().blocks - pool.config().slow_blocks))
      found.push_back(index);
  }
  return found;
}

TEST_CASE("a sequence outgrows fast memory, which keeps its newest blocks") {
  manager<> pool(two_regions(4, 12));
  const sequence_id id = start(pool, run_of(8));
  for (int length = 8; length < 64; ++length) feed(pool, id, {length});
  CHECK(fast_blocks(pool, id) == std::vector{12, 13, 14, 15});
  CHECK(pool.statistics().moved_blocks == 12);
  CHECK(pool.statistics().copied_blocks == 0);
  CHECK(!pool.reserve(id, 1));
}

TEST_CASE("idle blocks leave fast memory first, and come back when they are in use") {
  manager<> pool(two_regions(6, 12));
  const sequence_id old = start(pool, run_of(8));
  remember(pool, run_of(16, 100));
  const sequence_id young = start(pool, run_of(16, 200));
  CHECK(fast_blocks(pool, old) == std::vector{0, 1});
  CHECK(fast_blocks(pool, young) == std::vector{0, 1, 2, 3});

  pool.release(old);
  pool.release(young);
  const sequence_id again = start(pool, run_of(17, 100));
  CHECK(fast_blocks(pool, again) == std::vector{4});
  for (int step = 0; step < 9; ++step) pool.prepare();
  CHECK(fast_blocks(pool, again) == std::vector{0, 1, 2, 3, 4});
}

TEST_CASE("often read blocks come to fast memory and stay, without allocations") {
  manager<> pool(two_regions(6, 60, 0.25F));
  const sequence_id id = start(pool, run_of(4));
  for (int length = 4; length < 80; length += 4) feed(pool, id, run_of(4, length));
  std::vector<float> reads(66);
  const tokens next{7};
  std::size_t before = 0;
  for (int step = 0; step < 120; ++step) {
    if (step == 60) before = allocations();
    const bool has_room = pool.reserve(id, 1);
    const step_plan& plan = pool.prepare();
    for (int index = 0; has_room && index < pool.table().size(id.index); ++index)
      reads[static_cast<std::size_t>(pool.table().entry(id.index, index).block)] =
          index == 0 || index == 7 ? 100.0F : 10.0F + static_cast<float>((index + step) % 3);
    pool.observe(plan, reads);
    pool.commit(id, next);
  }
  CHECK(allocations() == before);
  const std::vector<int> fast = fast_blocks(pool, id);
  CHECK((fast.at(0) == 0 && fast.at(1) == 7 && fast.back() == 49));
  CHECK(pool.statistics().moved_blocks == 44 + 2 * 2);
}

}  // namespace
}  // namespace test
