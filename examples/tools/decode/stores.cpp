#include "decode/stores.hpp"

#include <xxhash.h>

#include <kvcache/tier/remote_store.hpp>
#include <kvcache/tiers.hpp>

#include "llm/safetensors.hpp"

namespace decode {

std::string identity_of(const llm::model_files& files) {
  std::string identity = files.read_json("config.json", [](const nlohmann::json& config) { return config.dump(); });
  const llm::safetensors weights(files);
  for (const std::span<const std::byte> file : weights.files()) {
    const XXH128_hash_t hash = XXH3_128bits(file.data(), file.size());
    identity += " " + std::to_string(hash.high64) + ":" + std::to_string(hash.low64);
  }
  return identity;
}

void add_stores(kvcache::tiers& tiers, const options& chosen, std::shared_ptr<std::byte> host_memory) {
  if (chosen.host_mib > 0)
    tiers.add(kvcache::host_store({.bytes = bytes_of(chosen.host_mib), .memory = std::move(host_memory)}));
  if (!chosen.cache_dir.empty())
    tiers.add(kvcache::disk_store({.folder = chosen.cache_dir, .bytes = bytes_of(chosen.disk_mib)}));
  if (!chosen.remote.empty()) tiers.add(kvcache::remote_store({.url = chosen.remote}));
}

}  // namespace decode
