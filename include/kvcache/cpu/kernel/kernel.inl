// The attention kernel, written once. Each header in cpu/simd/ includes this inside its namespace and
// target region, after the vector operations. It uses no lambda that touches a vector, because
// compilers disagree on which instruction set a lambda gets.

// clang-format off
#include "kvcache/cpu/kernel/softmax.inl"
#include "kvcache/cpu/kernel/mass.inl"
#include "kvcache/cpu/kernel/strips.inl"
#include "kvcache/cpu/kernel/bias.inl"
#include "kvcache/cpu/kernel/products.inl"
#include "kvcache/cpu/kernel/convert.inl"
#include "kvcache/cpu/kernel/widen.inl"
#include "kvcache/cpu/kernel/tile.inl"
#include "kvcache/cpu/kernel/dot_operands.inl"
#include "kvcache/cpu/kernel/group_operands.inl"
#include "kvcache/cpu/kernel/worker.inl"
// clang-format on
