#pragma once

#include <cstddef>
#include <kvcache/tier/tiers.hpp>
#include <memory>
#include <string>

#include "decode/options.hpp"
#include "llm/model_files.hpp"

namespace decode {

/// A hash of the config and of every byte of the weights, so that no edit of a model can meet its old keys.
[[nodiscard]] std::string identity_of(const llm::model_files& files);

/// Those that the options ask for. `host_memory` is empty, or what --host-mib is to use.
void add_stores(kvcache::tiers& tiers, const options& chosen, std::shared_ptr<std::byte> host_memory);

}  // namespace decode
