#include "replay/hosted_model.hpp"

#include <algorithm>
#include <kvcache/storage/floats.hpp>
#include <kvcache/view/sizing.hpp>

#include "size/model_layers.hpp"

namespace replay {
namespace {

template <class Storage>
hosted_model laid_out(const kvcache::model_shape& shape, int block_size) {
  const kvcache::detail::pool_layout<Storage> layout(kvcache::layer_groups(shape).places(), block_size,
                                                     kvcache::block_layout::head_major);
  const auto tokens = static_cast<std::size_t>(block_size);
  const kvcache::context_size block = kvcache::size_of_context<Storage>(shape, tokens, {.block_size = block_size});
  return {shape, layout.state_parts(), layout.block_bytes(), block.bytes_per_token * tokens + block.index_bytes};
}

}  // namespace

hosted_model read_model(const std::string& path, int block_size) {
  hosted_model found;
  size::with_config(path, [&](const size::config_fields& config) {
    const size::model_layers model = size::read_layers(config);
    if (!model.left_out.empty()) throw std::runtime_error("cannot size " + model.left_out.front());
    if (!model.cross.empty()) throw std::runtime_error("the model has cross-attention, but a trace has no encoder");
    if (!model.has_keys())
      throw std::runtime_error("no layer has keys and values, so a capacity in blocks has no size");
    const kvcache::model_shape shape{.layer_specs = model.layers};
    found = model.is_latent ? laid_out<kvcache::latent<kvcache::f16>>(shape, block_size)
                            : laid_out<kvcache::kv<kvcache::f16>>(shape, block_size);
  });
  return found;
}

}  // namespace replay
