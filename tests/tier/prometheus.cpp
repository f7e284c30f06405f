#include <cstdio>
#include <kvcache/interop/prometheus.hpp>

#include "tier/support.hpp"

namespace test::prometheus_cases {
namespace {

using namespace kvcache;

std::string two_caches() {
  return prometheus_text({{{.blocks = 7}, {{"shard", "0"}, {"model", "C:\\\"a\"}\nb 1 ü€😀"}}},
                          {{.blocks = 9}, {{"model", "plain"}, {"adapter", ""}}}});
}

TEST_CASE("several caches make one document, with their labels escaped") {
  CHECK(two_caches().starts_with(R"(# HELP kvcache_blocks Blocks in the pool.
# TYPE kvcache_blocks gauge
kvcache_blocks{model="C:\\\"a\"}\nb 1 ü€😀",shard="0"} 7
kvcache_blocks{model="plain"} 9
# HELP kvcache_used_blocks)"));
  CHECK(prometheus_text({}) == prometheus_text(std::vector<labeled_statistics>(1)));
}

TEST_CASE("labels that would spoil a scrape are refused") {
  const auto with = [](const std::string& name, const std::string& value) {
    return prometheus_text({{cache_statistics(), {{name, value}, {"model", "a"}}}, {{}, {{"model", "a"}}}});
  };
  for (const char* name : {"", "1st", "a-b", "__name__", "é"})
    CHECK_THROWS_WITH(with(name, "x"), ContainsSubstring("must be letters"));
  for (const char* value : {"\xE9t\xE9", "\x80", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82", "\xFF"})
    CHECK_THROWS_WITH(with("path", value), "the value of the label path is not UTF-8");
  CHECK_THROWS_WITH(with("model", "b"), "the label model is given twice");
  CHECK_THROWS_WITH(with("shard", ""), "two caches have the same labels: {model=\"a\"}");
}

TEST_CASE("promtool accepts that document, and not two that are joined") {
  child_process version({"promtool", "--version"});  // outside an assertion, which would turn its skip into a failure
  REQUIRE(version.wait() == 0);
  const auto is_accepted = [](const std::string& text) {
    std::FILE* const input = ::popen("promtool check metrics", "w");  // NOLINT(bugprone-command-processor)
    REQUIRE(input != nullptr);
    std::fputs(text.c_str(), input);
    return ::pclose(input) == 0;
  };
  CHECK(is_accepted(two_caches()));
  CHECK(!is_accepted(prometheus_text({}, "model=\"a\"") + prometheus_text({}, "model=\"b\"")));
}

}  // namespace
}  // namespace test::prometheus_cases
