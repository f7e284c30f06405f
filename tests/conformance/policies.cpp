#include <kvcache/conformance.hpp>
#include <kvcache/kvcache.hpp>

#include "support/checks.hpp"

namespace test {
namespace {

using namespace kvcache;
using namespace kvcache::conformance;

TEST_CASE("the library's policies conform") {
  CHECK_NOTHROW(check_allocator<free_list>());
  CHECK_NOTHROW(check_allocator<lowest_first>());
  CHECK_NOTHROW(check_table<flat_table>());
  CHECK_NOTHROW(check_table<paged_table>());
  CHECK_NOTHROW(check_eviction<lru>());
  CHECK_NOTHROW(check_eviction<lfu>());
  CHECK_NOTHROW(check_eviction<adaptive>());
  CHECK_NOTHROW(check_eviction<fifo>());
  CHECK_NOTHROW(check_eviction<sink_window<>>());
  CHECK_NOTHROW(check_format<f32>(0));
  CHECK_NOTHROW(check_format<f16>(0x1p-12F));
  CHECK_NOTHROW(check_format<bf16>(0x1p-9F));
  CHECK_NOTHROW(check_format<int8>(0.57F / 127));
  CHECK_NOTHROW(check_backend<cpu_backend>());
}

struct leaking_allocator : free_list {
  using free_list::free_list;
  void give_back(block_id block) noexcept {
    if (index_of(block) != 7) free_list::give_back(block);
  }
};

struct overlapping_table : flat_table {
  using flat_table::flat_table;
  [[nodiscard]] locator_type locator() const noexcept { return {flat_table::locator().row_entries / 2}; }
};

struct forgetful_order : fifo {
  void withdraw(block_id block) noexcept { withdrawn = block; }
  [[nodiscard]] block_id take() const noexcept { return withdrawn; }
  static void offer(block_id /*block*/) noexcept {}
  block_id withdrawn{};
};

struct truncating_format : int8 {
  static code encode(float value) noexcept { return static_cast<code>(value); }
};

struct lazy_backend : cpu_backend {
  using cpu_backend::cpu_backend;
  batch_view apply(const step_plan& plan) {
    kept = plan;
    kept.copies.clear();
    return cpu_backend::apply(kept);
  }
  step_plan kept;
};

TEST_CASE("the conformance suite finds planted bugs") {
  CHECK_THROWS_WITH(check_allocator<leaking_allocator>(), ContainsSubstring("available() is"));
  CHECK_THROWS_WITH(check_table<overlapping_table>(), ContainsSubstring("was lost"));
  CHECK_THROWS_WITH(check_eviction<forgetful_order>(), ContainsSubstring("not on offer"));
  CHECK_THROWS_WITH(check_format<truncating_format>(0.57F / 127), ContainsSubstring("is read back as"));
  CHECK_THROWS_WITH(check_backend<lazy_backend>(), ContainsSubstring("the plan's copies"));
}

TEST_CASE("the two allocators differ in which block comes next") {
  const auto after_freeing = [](auto allocator) {
    for (int taken = 0; taken < 200; ++taken) REQUIRE(allocator.take());
    for (const int block : {130, 70, 199}) allocator.give_back(block_id{block});
    return index_of(allocator.take().value());
  };
  CHECK(after_freeing(free_list(5000)) == 199);
  CHECK(after_freeing(lowest_first(5000)) == 70);
}

}  // namespace
}  // namespace test
