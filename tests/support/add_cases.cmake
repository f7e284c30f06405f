# Registers each test case of a Catch2 program with CTest. A skip is read from the summary, since Catch2 3.5 exits with
# the same status for a skip as for four failed assertions.
include(Catch)
function(kvcache_add_cases program label)
  catch_discover_tests(${program} TEST_PREFIX "${label}/" EXTRA_ARGS --rng-seed 1
    PROPERTIES LABELS ${label} SKIP_REGULAR_EXPRESSION "cases:.*1.skipped")
endfunction()
