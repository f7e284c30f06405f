#pragma once

// Checks for a policy of your own, to be called from any test framework.

// IWYU pragma: begin_exports
#include "kvcache/conformance/allocator.hpp"
#include "kvcache/conformance/backend.hpp"
#include "kvcache/conformance/eviction.hpp"
#include "kvcache/conformance/format.hpp"
#include "kvcache/conformance/table.hpp"
// IWYU pragma: end_exports
