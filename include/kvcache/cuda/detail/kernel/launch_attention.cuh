#pragma once

// Chooses the attention kernels for a layer. The launches depend on the batch's size and not on its contents, so a
// graph can replay them.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/cuda/cuda_context.cuh"
#include "kvcache/cuda/detail/kernel/decode_attention.cuh"
#include "kvcache/cuda/detail/kernel/general_attention.cuh"
#include "kvcache/cuda/detail/kernel/prefill_attention.cuh"
#include "kvcache/storage/int8.hpp"

namespace kvcache::detail::cuda {

/// The bits of one key channel plus those of one value channel.
template <class Storage>
inline constexpr int channel_bits =
    16 / operands<typename Storage::first_format>::packing + 16 / operands<typename Storage::second_format>::packing;

// Every tuning except `for_64_latent_heads` is meant to fit the 99 KiB of shared memory that all GPUs from sm_80 on
// have. If a kernel does not fit, another kernel takes its rows.

/// The keys in a decode step: about 8 KiB of keys and values, and no more than a block of staged keys. The widest heads
/// have registers for only one subtile.
template <class Storage>
[[nodiscard]] constexpr int decode_step_keys(int width) noexcept {
  if (width > 128) return subtile_keys;
  int max_keys = 64;
  if constexpr (staged_storage<Storage>) max_keys = Storage::first_format::block_size;
  const auto keys = static_cast<unsigned>(8 * 8192 / (width * channel_bits<Storage>));
  return std::clamp(static_cast<int>(std::bit_floor(keys)), subtile_keys, max_keys);
}

template <class Storage, int Width>
inline constexpr decode_tuning for_decode{.width = Width,
                                          .warps = Width * channel_bits<Storage> > 4096 ? 2 : 4,
                                          .step_keys = decode_step_keys<Storage>(Width),
                                          .stages = 2,
                                          .resident_blocks = Width <= 128 ? 3 : 2};

/// The keys in a prefill step: as many as fit without spilling registers. int8's keys need the most registers.
template <class Storage>
[[nodiscard]] constexpr int prefill_step_keys(int key_width) noexcept {
  return key_width <= (std::is_same_v<typename Storage::first_format, int8::key_format> ? 64 : 128) ? 64 : 32;
}

template <int KeyWidth, int ValueWidth, int StepKeys>
inline constexpr prefill_tuning for_prefill{.first_width = KeyWidth,
                                            .second_width = ValueWidth,
                                            .query_warps = 4,
                                            .channel_warps = 1,
                                            .tiles = ValueWidth <= 128 ? 2 : 1,
                                            .step_keys = StepKeys,
                                            .stages = 2,
                                            .resident_blocks = 2,
                                            .takes_bias = ValueWidth < 128 || StepKeys <= 32};

inline constexpr prefill_tuning for_16_latent_heads{.first_width = 512,
                                                    .second_width = 64,
                                                    .query_warps = 1,
                                                    .channel_warps = 4,
                                                    .tiles = 1,
                                                    .step_keys = 16,
                                                    .stages = 4,
                                                    .resident_blocks = 2};

/// The sums of 64 heads take half of a multiprocessor's registers.
inline constexpr prefill_tuning for_64_latent_heads{.first_width = 512,
                                                    .second_width = 64,
                                                    .query_warps = 4,
                                                    .channel_warps = 2,
                                                    .tiles = 1,
                                                    .step_keys = 32,
                                                    .stages = 2,
                                                    .resident_blocks = 1};

/// The kernel's thread blocks per multiprocessor. 0 if the GPU cannot run the kernel as it was compiled.
template <class Attention, class Layer>
[[nodiscard]] int resident_blocks(cuda_context& context) {
  const kernel_fit fit =
      fit_of(context, attention_kernel<Attention, Layer>, Attention::threads, Attention::shared_bytes);
  return fit.architecture >= Attention::architecture ? fit.resident_blocks : 0;
}

/// The most subtiles that a run touches, if it starts at a multiple of its length.
[[nodiscard]] constexpr int subtiles_of_run(int tokens) noexcept {
  return ceil_div(tokens + subtile_keys - std::gcd(tokens, subtile_keys), subtile_keys);
}

template <class Attention, class Layer>
void launch_kernel(cuda_context& context, const Layer& layer, attention_job job) {
  job.tile_queries = Attention::tile_queries(layer);
  const int heads = layer.queries_per_kv_head();
  int groups = ceil_div(heads, job.tile_queries);
  if (job.has_lists()) {  // a tile must not hold two tokens
    while (heads % groups != 0) ++groups;
    job.tile_queries = heads / groups;
    job.scatters = job.arguments.chosen.run_tokens % subtile_keys != 0 && Attention::can_scatter(job);
    job.run_subtiles = subtiles_of_run(job.arguments.chosen.run_tokens);
  }
  job.group_size = heads % groups == 0 ? heads / groups : heads;
  job.groups = layer.query_heads / job.group_size;

  const auto kernel = attention_kernel<Attention, Layer>;
  const kernel_fit fit = fit_of(context, kernel, Attention::threads, Attention::shared_bytes);
  const auto blocks = static_cast<unsigned>(std::min<std::int64_t>(
      {std::int64_t{fit.resident_blocks} * job.work.multiprocessors, job.work.max_blocks(),
       job.work.partial_floats() / (2 * job.tile_queries * partial_softmaxes::floats_for(job.value_size))}));
  launch(kernel,
         {.blocks = dim3(blocks),
          .threads = Attention::threads,
          .shared_bytes = Attention::shared_bytes,
          .starts_early = fit.architecture >= 90},
         context.stream(), layer, job);
}

/// Launches kernel `Few` for rows of up to `few_tokens` tokens, and `Many` for longer rows. If the GPU cannot run
/// `Many`, `Few` takes every row. If it cannot run `Few`, this launches nothing and returns false.
template <class Few, class Many, class Layer>
[[nodiscard]] bool launch_pair(cuda_context& context, const Layer& layer, attention_job job, int few_tokens) {
  if (resident_blocks<Few, Layer>(context) == 0) return false;
  // With one token per row this is a decode step, and one kernel will do. With lists, each token is like one.
  const bool is_decode = job.tokens <= job.rows.size() || job.has_lists();
  const bool suits_many = !job.has_lists() || Many::takes == features::lists;
  if (suits_many && (!is_decode || few_tokens == 0) && resident_blocks<Many, Layer>(context) > 0) {
    attention_job longer = job;
    longer.min_tokens = few_tokens + 1;
    launch_kernel<Many>(context, layer, longer);
    job.max_tokens = few_tokens;
  }
  if (job.max_tokens > 0) launch_kernel<Few>(context, layer, job);
  return true;
}

template <int KeyWidth, int ValueWidth, class Layer>
[[nodiscard]] bool launch_for_widths(cuda_context& context, const Layer& layer, const attention_job& job) {
  using storage = typename Layer::storage;
  if (layer.first.width > KeyWidth || layer.second.width > ValueWidth) return false;
  // The decode kernel reads the keys again for each 8 queries, so narrower codes allow it more tokens. It always takes
  // one token of up to 16 heads, whose two groups read the keys at the same time.
  const int heads = layer.queries_per_kv_head();
  const int few_tokens = greater(8 * (32 / channel_bits<storage>) / heads, heads <= 16 ? 1 : 0);
  using few = decode_attention<Layer, for_decode<storage, KeyWidth <= 128 ? KeyWidth : 256>>;
  constexpr prefill_tuning tuning = for_prefill<KeyWidth, ValueWidth, prefill_step_keys<storage>(KeyWidth)>;
  using many = prefill_attention<Layer, tuning>;
  if constexpr (!tuning.takes_bias) {
    using shorter = prefill_attention<Layer, for_prefill<KeyWidth, ValueWidth, 32>>;
    // With two resident thread blocks, one's softmax overlaps the other's products. Before the H100, two fit only with
    // shorter steps.
    const bool is_alone = channel_bits<storage> >= 16 && resident_blocks<many, Layer>(context) < 2;
    if (is_alone || job.needs_bias_kernel()) return launch_pair<few, shorter>(context, layer, job, few_tokens);
  }
  return launch_pair<few, many>(context, layer, job, few_tokens);
}

/// Whether a plane's subtiles can be copied in 16-byte chunks. A row of 4-bit codes may end in half a chunk. With a
/// table of cells, scales are read one by one and need no alignment.
template <class Format>
[[nodiscard]] bool has_aligned_subtiles(const plane_view<Format>& plane, bool is_of_cells) noexcept {
  const bool has_half_chunks = nibble_format<Format> && plane.width % (2 * chunk_bytes) != 0;
  if (!has_aligned_rows(plane, has_half_chunks ? chunk_bytes / 2 : chunk_bytes)) return false;
  const plane_strides& strides = plane.scale_strides;
  return is_of_cells || !(scaled_format<Format> || staged_format<Format>) ||
         (is_multiple(plane.scales, chunk_bytes) && (staged_format<Format> || strides.token == 1) &&
          (strides.block | strides.head) * std::int64_t{sizeof(*plane.scales)} % chunk_bytes == 0);
}

/// A benchmark or a test whose heads have one width may specialize this, and so compile about a quarter of the kernels.
template <class Layer>
inline constexpr int only_width = 0;

template <class Layer>
[[nodiscard]] bool launch_on_tensor_cores(cuda_context& context, const Layer& layer, const attention_job& job) {
  constexpr bool is_of_cells = lists_cells<decltype(Layer::table)>;
  const bool has_subtiles =
      is_of_cells || (layer.block_size >= subtile_keys && (layer.block_size & (layer.block_size - 1)) == 0);
  // Float queries ask for float accuracy, which tensor cores do not have.
  const bool suits = job.arguments.queries.type != element_type::f32 &&
                     job.arguments.sink_queries.type != element_type::f32 && job.is_aligned && has_subtiles &&
                     has_aligned_subtiles(layer.first, is_of_cells) &&
                     has_aligned_subtiles(layer.second, is_of_cells) && layer.staging.part_tokens % subtile_keys == 0;
  if (!suits) return false;
  if constexpr (Layer::storage::is_latent) {
    return layer.first.width <= for_16_latent_heads.first_width &&
           layer.second.width <= for_16_latent_heads.second_width &&
           launch_pair<prefill_attention<Layer, for_16_latent_heads>, prefill_attention<Layer, for_64_latent_heads>>(
               context, layer, job, 16 / layer.queries_per_kv_head());
  } else if constexpr (only_width<Layer> != 0) {
    return launch_for_widths<only_width<Layer>, only_width<Layer>>(context, layer, job);
  } else {
    return launch_for_widths<64, 64>(context, layer, job) || launch_for_widths<128, 128>(context, layer, job) ||
           launch_for_widths<192, 128>(context, layer, job) || launch_for_widths<256, 256>(context, layer, job);
  }
}

template <class Layer>
void launch_attention(cuda_context& context, const Layer& layer, attention_job job) {
  using storage = typename Layer::storage;
  if constexpr (tensor_core_format<typename storage::first_format> &&
                tensor_core_format<typename storage::second_format>) {
    // Only the general kernel counts ALiBi's distances along a path through a tree.
    const logit_bias& bias = job.arguments.bias;
    const bool leaves_trees = job.may_have_trees() && bias.slopes != nullptr && !bias.mask_holds_distances;
    if (leaves_trees) job.filter = row_filter::without_tree;
    const bool is_launched = launch_on_tensor_cores(context, layer, job);
    if (is_launched && !leaves_trees) return;
    job.filter = is_launched ? row_filter::with_tree : row_filter::all;
  }
  launch_kernel<general_attention<Layer>>(context, layer, job);
}

}  // namespace kvcache::detail::cuda
