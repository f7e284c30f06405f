// The CPU's kernels for one format. The build compiles this once for each.

#include "add_pools.hpp"

namespace kvcache::python {
namespace {
[[maybe_unused]] const bool is_added = add_pools<KVCACHE_FORMAT, cpu_backend, KVCACHE_WITH_LATENT != 0>();
}  // namespace
}  // namespace kvcache::python
