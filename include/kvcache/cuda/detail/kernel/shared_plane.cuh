#pragma once

#include <cstdint>
#include <numeric>

#include "kvcache/cuda/detail/kernel/operands.cuh"
#include "kvcache/cuda/detail/kernel/subtile_list.cuh"
#include "kvcache/cuda/detail/kernel/vectors.cuh"

namespace kvcache::detail::cuda {

/// The order of the four 8 × 8 matrices in 16 rows of two chunks.
enum class matrix_order : std::uint8_t { down_first, across_first };

/// Rows of 16-byte chunks in shared memory. They are swizzled, so that a column of 8 covers every memory bank.
template <int Rows, int Chunks>
class shared_matrix {
  static constexpr unsigned period = std::gcd(Chunks, 8);

 public:
  [[nodiscard]] __device__ uint4& at(unsigned row, unsigned chunk) noexcept {
    return chunks_[row * Chunks + chunk / period * period + ((chunk ^ row / (8 / period)) % period)];
  }

  template <matrix_order Order, bool Transposed = false>
  __device__ void load(std::uint32_t (&words)[4], unsigned first_row, unsigned chunk_pair) noexcept {
    const unsigned lane = threadIdx.x % warp_threads;
    const unsigned row = Order == matrix_order::down_first ? lane % 16 : lane % 8 + lane / 16 * 8;
    const unsigned chunk = Order == matrix_order::down_first ? lane / 16 : lane / 8 % 2;
    load_matrices<Transposed>(words, &at(row, 2 * chunk_pair + chunk) + first_row * Chunks);
  }

 private:
  alignas(128) uint4 chunks_[Rows * Chunks];  // where asynchronous copies are fastest
};

/// What a format stores beside the codes of some subtiles.
template <class Format, int Width, int Subtiles>
struct plane_scales {};

template <scaled_format Format, int Width, int Subtiles>
struct plane_scales<Format, Width, Subtiles> {
  alignas(chunk_bytes) typename scale_of<Format>::type scales[Subtiles * subtile_keys];
};

template <staged_format Format, int Width, int Subtiles>
struct plane_scales<Format, Width, Subtiles> {
  alignas(chunk_bytes) typename Format::step steps[Subtiles][Width];
  typename Format::centre centres[Subtiles][Width];

  /// Reads the steps and centres of 2 × `Pairs` channels. Each field of the codes starts at a fixed place in the
  /// arrays, however narrow the head.
  template <int Pairs>
  __device__ void read_ranges(range_pair (&ranges)[Pairs], int subtile, int channel) const noexcept {
    const auto read = [&]<class T>(const T* first, int pair) {
      const auto words = bit_cast<vector<std::uint32_t, Pairs * sizeof(T) / 2>>(load_vector<2 * Pairs>(first));
      if constexpr (sizeof(T) == 2) {
        return words.at[pair];
      } else {
        return widen<T>(words.at[pair / 2], pair % 2 * 2, pair % 2 * 2 + 1);
      }
    };
#pragma unroll
    for (int i = 0; i < Pairs; ++i)
      ranges[i] = {read(&steps[subtile][channel], i), read(&centres[subtile][channel], i)};
  }
};

/// One step's keys or values in shared memory, as they are stored. A head may be narrower than `Width`.
template <tensor_core_format Format, int Width, int Keys>
struct shared_plane : plane_scales<Format, Width, Keys / subtile_keys> {
  using format = Format;
  using code = typename Format::code;
  static constexpr int width = Width;
  static constexpr int chunks = packing<Format>::packs(Width) * int{sizeof(code)} / chunk_bytes;

  shared_matrix<Keys, chunks> codes;

  /// Whether `fill_codes` may take several subtiles of a plane at once.
  template <class Alike>
  [[nodiscard]] __device__ static bool has_whole_chunks(const plane_view<Alike>& plane) noexcept {
    return !nibble_format<Format> || (plane.width & (2 * chunk_bytes - 1)) == 0;
  }

  /// Starts to copy the codes of `Subtiles` subtiles from `index` on, with `Threads` threads. If there are several,
  /// they must lie in one block and lack no key. Absent keys and channels become zeros, since 0 × a stale NaN is not 0.
  template <int Threads, int Subtiles = 1, class Alike, class Place>
    requires std::is_same_v<typename Alike::code, code>
  __device__ void fill_codes(int index, const plane_view<Alike>& plane, Place place, int head,
                             unsigned present = UINT16_MAX) noexcept {
    constexpr unsigned across = row_threads<Threads>;
    constexpr unsigned down = Threads / across;
    static_assert(across * subtile_keys >= warp_threads, "a warp stays whole, for `displacement`");
    const unsigned first_row = threadIdx.x % Threads / across;
    const unsigned first_chunk = threadIdx.x % across;
    if (down > subtile_keys && first_row >= subtile_keys) return;
    const int row_bytes = (plane.width >> (operands<Format>::fields - 1)) * int{sizeof(code)} -
                          static_cast<int>(first_chunk) * chunk_bytes;
    const std::int64_t stride = plane.strides.token * std::int64_t{sizeof(code)};
    const token_place start = start_of(place);
    const code* row_codes =
        plane.codes + plane.strides.at(start.block, head, start.offset + static_cast<int>(first_row));
    const auto* from = reinterpret_cast<const std::byte*>(row_codes) + first_chunk * chunk_bytes;
    // The swizzle repeats every 8 rows.
    const auto target = [&](unsigned row, unsigned chunk) {
      return &codes.at(first_row + row % 8, first_chunk + chunk) + (index * subtile_keys + row / 8 * 8) * chunks;
    };

    constexpr bool is_scattered = std::is_same_v<Place, scattered_keys>;
    if (!is_scattered && (Subtiles > 1 || (present == UINT16_MAX && has_whole_chunks(plane)))) {
#pragma unroll
      for (int row = 0; row < Subtiles * subtile_keys; row += down, from += down * stride) {
        const std::byte* const source = from + displacement(place, plane.strides, first_row + row);
#pragma unroll
        for (int chunk = 0; chunk < chunks; chunk += across)
          copy_async(target(row, chunk), source + chunk * chunk_bytes, chunk * chunk_bytes < row_bytes);
      }
    } else {
      constexpr int piece_bytes = nibble_format<Format> ? chunk_bytes / 2 : chunk_bytes;
#pragma unroll 1
      for (int row = 0; row < subtile_keys; row += down, from += down * stride) {
        const std::byte* const source = from + displacement(place, plane.strides, first_row + row);
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk += across) {
#pragma unroll
          for (int byte = 0; byte < chunk_bytes; byte += piece_bytes) {
            copy_async<piece_bytes>(reinterpret_cast<std::byte*>(target(row, chunk)) + byte,
                                    source + chunk * chunk_bytes + byte,
                                    (present >> (first_row + row) & 1U) != 0 && chunk * chunk_bytes + byte < row_bytes);
          }
        }
      }
    }
  }

  /// Starts to copy the subtiles' scales, or for staged keys their block's steps and centres.
  template <int Threads, int Subtiles = 1>
  __device__ void fill_scales([[maybe_unused]] int index, [[maybe_unused]] const plane_view<Format>& plane,
                              [[maybe_unused]] token_place place, [[maybe_unused]] int head) noexcept {
    if constexpr (scaled_format<Format> || staged_format<Format>) {
      constexpr unsigned chunk_scales = chunk_bytes / sizeof(*plane.scales);
      const unsigned first = threadIdx.x % Threads * chunk_scales;
      const std::int64_t start = plane.scale_strides.at(place.block, head, 0);
      if constexpr (scaled_format<Format>) {
        if (first < unsigned{Subtiles * subtile_keys})
          copy_async(&this->scales[index * subtile_keys + first], plane.scales + start + (place.offset + first), true);
      } else if (first < unsigned{Width}) {
        static_assert(Width <= Threads * chunk_scales);
        constexpr unsigned field_width = Width / operands<Format>::fields;
        const unsigned head_field_width = static_cast<unsigned>(plane.width) / operands<Format>::fields;
        const std::int64_t at = start + (first / field_width * head_field_width + first % field_width);
        copy_async(&this->steps[index][first], plane.scales + at, first % field_width < head_field_width);
        copy_async(&this->centres[index][first], plane.centres + at, first % field_width < head_field_width);
      }
    }
  }

  /// The scales of cells and of scattered keys are loaded one by one, since each is too small for an asynchronous copy.
  template <int Threads, int Subtiles = 1>
  __device__ void fill_scales(int index, const plane_view<Format>& plane, subtile_cells cells, int head) noexcept {
    fill_scales<Threads>(index, plane, scattered_keys{{cells.own, 0}}, head);
  }
  template <int Threads, int Subtiles = 1>
  __device__ void fill_scales([[maybe_unused]] int index, [[maybe_unused]] const plane_view<Format>& plane,
                              [[maybe_unused]] scattered_keys keys, [[maybe_unused]] int head) noexcept {
    if constexpr (scaled_format<Format>) {
      if (const unsigned key = threadIdx.x % Threads; key < subtile_keys)
        this->scales[index * subtile_keys + key] =
            plane.scales[plane.scale_strides.at(keys.own.block, head, keys.own.offset)];
    }
  }

  /// What a key's operands are to be multiplied by.
  [[nodiscard]] __device__ float scale([[maybe_unused]] int key) const noexcept {
    if constexpr (scaled_format<Format>) {
      return static_cast<float>(this->scales[key]) * operands<Format>::code_scale;
    } else {
      return 1;
    }
  }

 private:
  // A subtile's key i lies displacement(i) bytes after the row that is i rows after its start.
  [[nodiscard]] __device__ static token_place start_of(token_place place) noexcept { return place; }
  [[nodiscard]] __device__ static token_place start_of(subtile_cells /*cells*/) noexcept { return {block_id{0}, 0}; }
  [[nodiscard]] __device__ static token_place start_of(scattered_keys /*keys*/) noexcept { return {block_id{0}, 0}; }
  [[nodiscard]] __device__ static int displacement(token_place /*place*/, const plane_strides& /*strides*/,
                                                   unsigned /*key*/) noexcept {
    return 0;
  }
  [[nodiscard]] __device__ static std::int64_t displacement(subtile_cells cells, const plane_strides& strides,
                                                            unsigned key) noexcept {
    const int rows = __shfl_sync(all_lanes, index_of(cells.own), static_cast<int>(key)) - static_cast<int>(key);
    return rows * (strides.token * std::int64_t{sizeof(code)});
  }
  [[nodiscard]] __device__ static std::int64_t displacement(scattered_keys keys, const plane_strides& strides,
                                                            unsigned key) noexcept {
    const block_id block{__shfl_sync(all_lanes, index_of(keys.own.block), static_cast<int>(key))};
    const int rows = __shfl_sync(all_lanes, keys.own.offset, static_cast<int>(key)) - static_cast<int>(key);
    return strides.at(block, 0, rows) * std::int64_t{sizeof(code)};
  }

  template <int Threads>
  static constexpr unsigned row_threads = std::gcd(std::gcd(chunks, Threads), 8 * ceil_div(Threads, 128));
};

}  // namespace kvcache::detail::cuda
