#pragma once

#include <algorithm>
#include <cstdint>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/compiler.hpp"
#include "kvcache/cpu/cpu_context.hpp"
#include "kvcache/cpu/detail/checks.hpp"
#include "kvcache/cpu/detail/simd/all.hpp"
#include "kvcache/cpu/detail/summarize.hpp"

namespace kvcache {
namespace detail::cpu {

/// Writes the tokens of one thread.
template <class Layer>
struct writer {
  const Layer& layer;
  const batch_view& batch;
  const plane_tensors<const void>& planes;
  bool has_vectors;
  float* memory;

  /// The floats that `memory` must hold: a row of values, a row each of steps and centres, and 16 rows of codes. Or
  /// a run of keys, to be summarized.
  [[nodiscard]] static std::int64_t floats_for(const Layer& layer) noexcept {
    const int width = round_up(greater(layer.first.width, layer.second.width), widest_vector) + widest_vector;
    return greater((3 + subtile_tokens) * width, summary_tokens * layer.key_size());
  }

  void write_tokens(std::int64_t first, std::int64_t end) const noexcept {
    for (int tokens = 0; first < end; first += tokens) {
      tokens = 1;
      if (batch.slot(first, layer.group) < 0) continue;
      while (first + tokens < end && continues_run(first + tokens)) ++tokens;
      for_each_plane(layer, batch, planes, first, [&](const auto& plane, token_place place, const auto& tensor) {
        for (int head = 0; head < layer.kv_heads; ++head) write_head(plane, tensor, {first, tokens, place}, head);
      });
    }
  }

  /// For a token that `makes_final` some keys, once all tokens are written.
  void finish(std::int64_t token, int head) const noexcept {
    if constexpr (staged_storage<typename Layer::storage>) seal(token, head);
    if (!layer.summaries.empty())
      summarize_up_to(layer, place_of_slot(layer, batch.slot(token, layer.group)), head, memory);
  }

 private:
  void seal(std::int64_t token, int head) const noexcept {
    if (layer.key_plane().width == 0) return;
    if constexpr (plain_format<key_format_of<typename Layer::storage>>) {
#ifdef KVCACHE_X86_64
      if (has_vectors) return avx2::seal_head(layer, batch, token, head, memory);
#elif defined(__aarch64__)
      if (has_vectors) return neon::seal_head(layer, batch, token, head, memory);
#endif
    }
    seal_packs(layer, batch, token, head);
  }

  [[nodiscard]] bool continues_run(std::int64_t token) const noexcept {
    const std::int64_t slot = batch.slot(token, layer.group);
    const std::int64_t offset = slot % layer.block_size;
    const int part_tokens = layer.staging.part_tokens;
    return slot == batch.slot(token - 1, layer.group) + 1 && offset % subtile_tokens != 0 &&
           (part_tokens == 0 || offset % part_tokens != 0);
  }

  /// Writing is bound by memory, so AVX-512 would be no faster than AVX2.
  template <class Format>
  void write_head(const plane_view<Format>& plane, const shaped_tensor<const void>& tensor, const token_run& run,
                  int head) const noexcept {
    if constexpr (plain_format<Format>) {
#ifdef KVCACHE_X86_64
      if (has_vectors) return avx2::write_run(plane, tensor, run, head, memory);
#elif defined(__aarch64__)
      if (has_vectors) return neon::write_run(plane, tensor, run, head, memory);
#endif
    }
    for (int token = 0; token < run.tokens; ++token) {
      portable::read_head(tensor, run.first_token + token, head, plane.width, memory);
      write_row(plane, {run.place.block, run.place.offset + token}, head, memory);
    }
  }
};

}  // namespace detail::cpu

/// Stores the batch's tokens in their slots, in the layer's formats. `first` and `second` are
/// [token][KV head][plane width]: keys, already rotated, and values; or latent and rotary parts.
template <class Storage, class Table>
void write(cpu_context& context, const layer_view<Storage, Table>& layer, const batch_view& batch, input_tensor first,
           input_tensor second) {
  detail::validate(layer, memory_space::host);
  detail::require_writable(layer);
  detail::cpu::check_slots(layer, batch);
  const auto planes = detail::check_planes(layer, batch.tokens(), first, second);

  using writer = detail::cpu::writer<layer_view<Storage, Table>>;
  constexpr std::int64_t min_heads = 64;  // fewer rows than this are not worth another thread
  const std::int64_t tokens = batch.tokens();
  const auto workers =
      static_cast<int>(std::clamp<std::int64_t>(tokens * layer.kv_heads / min_heads, 1, context.threads()));
  auto* const memory = schedule_of(context).memory().template at_least<float>(workers * writer::floats_for(layer));
  const auto writer_of = [&](int worker) {
    return writer{layer, batch, planes, context.instructions() != instruction_set::portable,
                  memory + worker * writer::floats_for(layer)};
  };
  context.parallel_for(workers, [&](int worker) {
    writer_of(worker).write_tokens(tokens * worker / workers, tokens * (worker + 1) / workers);
  });

  if (detail::staged_storage<Storage> || !layer.summaries.empty()) {
    context.parallel_for(workers, [&](int worker) {
      for (std::int64_t token = 0, job = 0; token < tokens; ++token) {
        if (!detail::makes_final(layer, batch, token)) continue;
        for (int head = 0; head < layer.kv_heads; ++head) {
          if (job++ % workers == worker) writer_of(worker).finish(token, head);
        }
      }
    });
  }
}

}  // namespace kvcache
