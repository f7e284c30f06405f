#pragma once

#include <ggml.h>

#include <cstdint>
#include <kvcache/core/step_plan.hpp>
#include <kvcache/cpu/cpu_context.hpp>
#include <vector>

namespace plugin {

/// Computes ggml's `GGML_OP_FLASH_ATTN_EXT` with `kvcache::attend`, reading ggml's tensors in place.
class flash_attention {
 public:
  /// False for an operation that is better left to ggml. It looks only at types and shapes.
  [[nodiscard]] static bool serves(const ggml_tensor& op) noexcept;

  void compute(kvcache::cpu_context& cpu, const ggml_tensor& op);

 private:
  // Kept from call to call, so that a steady step allocates nothing.
  std::vector<kvcache::batch_row> rows_;
  std::vector<std::int32_t> cells_;
  std::vector<float> slopes_;
};

}  // namespace plugin
