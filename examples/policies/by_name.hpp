#pragma once

// From the names of policies, given at run time, to their types.

#include <kvcache/kvcache.hpp>
#include <string>

#include "policies/flags.hpp"

namespace policies {

/// Calls `use(storage)` if `name` is one of `storage_names`.
void with_storage(const std::string& name, const auto& use) {
  using kvcache::kv;
  if (name == "f32") use(kv<kvcache::f32>());
  if (name == "f16") use(kv<kvcache::f16>());
  if (name == "bf16") use(kv<kvcache::bf16>());
  if (name == "int8") use(kv<kvcache::int8>());
  if (name == "fp8-e4m3") use(kv<kvcache::fp8_e4m3>());
  if (name == "fp8-e5m2") use(kv<kvcache::fp8_e5m2>());
  if (name == "int4") use(kv<kvcache::int4>());
}

void with_eviction(const eviction_choice& chosen, const auto& use) {
  if (chosen.name == "lru") use(kvcache::lru());
  if (chosen.name == "lfu") use(kvcache::lfu());
  if (chosen.name == "fifo") use(kvcache::fifo());
  if (chosen.streams()) use(kvcache::sink_window<>(chosen.retention()));
}

}  // namespace policies
