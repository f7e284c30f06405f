#include "policies/cpu_attention.hpp"

template struct policies::cpu_kernels<kvcache::kv<kvcache::f32>>;
template struct policies::cpu_kernels<kvcache::kv<kvcache::f16>>;
template struct policies::cpu_kernels<kvcache::kv<kvcache::bf16>>;
template struct policies::cpu_kernels<kvcache::kv<kvcache::int8>>;
template struct policies::cpu_kernels<kvcache::kv<kvcache::fp8_e4m3>>;
template struct policies::cpu_kernels<kvcache::kv<kvcache::fp8_e5m2>>;
template struct policies::cpu_kernels<kvcache::kv<kvcache::int4>>;
