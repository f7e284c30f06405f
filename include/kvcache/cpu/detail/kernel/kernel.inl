// The attention kernel, written once. Each header in cpu/detail/simd/ includes this inside its namespace and target
// region, after the vector operations. It uses no lambda that touches a vector, because compilers disagree on which
// instruction set a lambda gets.
//
// KVCACHE_NOINLINE marks two kinds of function here: a hot loop that needs all the vector registers to itself, and a
// large or rarely used body that would otherwise be copied into the loop over tiles, once for each format.

// clang-format off
#include "kvcache/cpu/detail/kernel/softmax.inl"
#include "kvcache/cpu/detail/kernel/mass.inl"
#include "kvcache/cpu/detail/kernel/subtiles.inl"
#include "kvcache/cpu/detail/kernel/bias.inl"
#include "kvcache/cpu/detail/kernel/products.inl"
#include "kvcache/cpu/detail/kernel/convert.inl"
#include "kvcache/cpu/detail/kernel/widen.inl"
#include "kvcache/cpu/detail/kernel/tile.inl"
#include "kvcache/cpu/detail/kernel/dot_operands.inl"
#include "kvcache/cpu/detail/kernel/group_operands.inl"
#include "kvcache/cpu/detail/kernel/summaries.inl"
#include "kvcache/cpu/detail/kernel/worker.inl"
// clang-format on
