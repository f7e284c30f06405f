#pragma once

// The cache, its policies and its CPU kernels. Needs only C++20 and the standard library.

// IWYU pragma: begin_exports
#include "kvcache/alloc/free_list.hpp"
#include "kvcache/alloc/lowest_first.hpp"
#include "kvcache/cache.hpp"
#include "kvcache/core/rope.hpp"
#include "kvcache/core/version.hpp"
#include "kvcache/cpu/attend.hpp"
#include "kvcache/cpu/cpu_backend.hpp"
#include "kvcache/cpu/gather.hpp"
#include "kvcache/cpu/index.hpp"
#include "kvcache/cpu/move_drafts.hpp"
#include "kvcache/cpu/state.hpp"
#include "kvcache/cpu/thread_team.hpp"
#include "kvcache/cpu/write.hpp"
#include "kvcache/eviction/adaptive.hpp"
#include "kvcache/eviction/budget.hpp"
#include "kvcache/eviction/orders.hpp"
#include "kvcache/eviction/sink_window.hpp"
#include "kvcache/storage/floats.hpp"
#include "kvcache/storage/fp8.hpp"
#include "kvcache/storage/int4.hpp"
#include "kvcache/storage/int8.hpp"
#include "kvcache/table/flat_table.hpp"
#include "kvcache/table/foreign_tables.hpp"
#include "kvcache/table/paged_table.hpp"
#include "kvcache/view/sizing.hpp"
// IWYU pragma: end_exports
