#pragma once

#include <type_traits>

#include "kvcache/cuda/detail/kernel/operand_plane.cuh"

namespace kvcache::detail::cuda {

/// The pipeline that loads a thread block's steps into shared memory as operands. 16-bit planes are copied into a ring
/// of stages, and used there. Narrower codes are converted from their ring into one more buffer, so their ring has one
/// stage fewer.
template <class Layer, int FirstWidth, int SecondWidth, int Keys, int Stages, int Threads>
class step_buffers {
  using first_type = operand_plane<typename Layer::storage::first_format, FirstWidth, Keys>;
  using second_type = operand_plane<typename Layer::storage::second_format, SecondWidth, Keys>;
  template <class Plane>
  static constexpr bool is_ready = Plane::operand::packing == 1 && !scaled_format<typename Plane::stored_type::format>;
  static constexpr bool converts = !is_ready<first_type> || !is_ready<second_type>;
  static constexpr int subtile_threads = Threads / (Keys / subtile_keys);

 public:
  /// How many steps are on their way while one is used.
  static constexpr int lead = Stages - 1;

  struct planes {
    first_type first;
    second_type second;

    template <bool IsSecond>
    [[nodiscard]] __device__ auto& get() noexcept {
      if constexpr (IsSecond) {
        return second;
      } else {
        return first;
      }
    }
  };

  /// Starts the copies of a step. The caller commits them.
  template <features Features>
  __device__ void fetch(const Layer& layer, [[maybe_unused]] const attention_job& job, const piece& part,
                        const subtile* step, int iteration) noexcept {
    subtile keys = step[own_subtile()];
    if (keys.seen == coverage::none) return;
    if constexpr (Features == features::lists && scatters_keys<Layer>) {
      if (part.is_scattered) {
        const scattered_keys place = scattered_place_of(layer, job, part, keys);
        return fetch_from(layer, keys, place, part.tile.kv_head, iteration);
      }
    }
    fetch_from(layer, keys, place_of(layer, part.tile, keys), part.tile.kv_head, iteration);
  }

  /// The whole thread block waits for a step. After that, the step of `iteration + lead` may be fetched.
  __device__ void await([[maybe_unused]] const Layer& layer, [[maybe_unused]] const subtile* step,
                        [[maybe_unused]] int head, int iteration) noexcept {
    await_copies<lead - 1>();
    __syncthreads();
    if constexpr (converts) {
      const subtile keys = step[own_subtile()];
      if (keys.seen == coverage::none) return;
      convert(ready_[0].first, codes_[static_cast<unsigned>(iteration) % lead].first, layer, layer.first.width, keys,
              head);
      convert(ready_[0].second, codes_[static_cast<unsigned>(iteration) % lead].second, layer, layer.second.width, keys,
              head);
      if (staged_storage<typename Layer::storage> && is_staged(keys.part)) await_copies<0>();
      __syncthreads();
    }
  }

  [[nodiscard]] __device__ planes& ready(int iteration) noexcept {
    return ready_[converts ? 0 : static_cast<unsigned>(iteration) % Stages];
  }

 private:
  struct stored_planes {
    typename first_type::stored_type first;
    typename second_type::stored_type second;
  };
  struct nothing {};

  [[nodiscard]] __device__ static int own_subtile() noexcept {
    return subtile_threads == Threads ? 0 : static_cast<int>(threadIdx.x / subtile_threads);
  }

  template <class Place>
  __device__ void fetch_from(const Layer& layer, const subtile& keys, Place place, int head, int iteration) noexcept {
    const auto fill = [&](auto& target, const auto& plane) {
      target.template fill_codes<subtile_threads>(own_subtile(), plane, place, head, keys.present);
      target.template fill_scales<subtile_threads>(own_subtile(), plane, place, head);
    };
    if constexpr (converts) {
      fill(codes_[static_cast<unsigned>(iteration) % lead].first, layer.first);
      fill(codes_[static_cast<unsigned>(iteration) % lead].second, layer.second);
    } else {
      fill_as_operands(ready(iteration).first, layer.first, keys, place, head);
      fill_as_operands(ready(iteration).second, layer.second, keys, place, head);
    }
  }

  template <class Plane, class Format, class Place>
  __device__ static void fill_as_operands(Plane& target, const plane_view<Format>& plane, const subtile& keys,
                                          Place place, int head) noexcept {
    target.numbers.template fill_codes<subtile_threads>(own_subtile(), plane, place, head, keys.present);
  }

  /// Converts the thread's subtile to operands. Keys that are still staged in f16 are copied in directly, which can
  /// start only now that the target is free.
  template <class Plane>
  __device__ static void convert(Plane& target, typename Plane::stored_type& stored,
                                 [[maybe_unused]] const Layer& layer, int width, const subtile& keys,
                                 [[maybe_unused]] int head) noexcept {
    if constexpr (staged_format<typename Plane::stored_type::format>) {
      if (is_staged(keys.part)) {
        const key_staging& staging = layer.staging;
        fill_as_operands(target, staging.keys, keys,
                         token_place{keys.staged, keys.position & (staging.part_tokens - 1)}, head);
        commit_copies();
        return;
      }
    }
    target.template convert<subtile_threads>(stored, own_subtile(), keys, width);
  }

  planes ready_[converts ? 1 : Stages];
  std::conditional_t<converts, stored_planes, nothing> codes_[lead];
};

}  // namespace kvcache::detail::cuda
