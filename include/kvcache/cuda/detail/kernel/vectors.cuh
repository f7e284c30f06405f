#pragma once

// Several channels of an engine's tensor in one load or store.

#include <cstddef>
#include <cstdint>

#include "kvcache/cuda/detail/hardware.cuh"
#include "kvcache/view/plane_view.hpp"
#include "kvcache/view/tensor.hpp"

namespace kvcache::detail::cuda {

/// A *chunk* is the 16 bytes that a thread can move in one instruction.
inline constexpr int chunk_bytes = 16;

template <class T, int Size>
struct alignas(sizeof(T) * Size < chunk_bytes ? sizeof(T) * Size : chunk_bytes) vector {
  T at[Size];
};

template <int Size, class T>
[[nodiscard]] __device__ vector<T, Size> load_vector(const T* first) noexcept {
  return *reinterpret_cast<const vector<T, Size>*>(first);
}

template <class T, int Size>
__device__ void store_vector(T* first, const vector<T, Size>& values) noexcept {
  *reinterpret_cast<vector<T, Size>*>(first) = values;
}

template <class To, class From, int Size>
[[nodiscard]] __device__ vector<To, Size> convert(const vector<From, Size>& values) noexcept {
  vector<To, Size> result;
#pragma unroll
  for (int i = 0; i < Size; ++i) result.at[i] = To(static_cast<float>(values.at[i]));
  return result;
}

/// Two values of an f16 or bf16 tensor, as operands of a tensor core.
template <class Operand>
[[nodiscard]] __device__ std::uint32_t as_operands(std::uint32_t word, element_type type) noexcept {
  if (type == element_type_of<Operand>) return word;
  using other = std::conditional_t<std::is_same_v<Operand, half>, bfloat16, half>;
  const auto values = bit_cast<vector<other, 2>>(word);
  return pack<Operand>(static_cast<float>(values.at[0]), static_cast<float>(values.at[1]));
}

[[nodiscard]] inline bool is_multiple(const void* address, std::int64_t bytes) noexcept {
  return reinterpret_cast<std::uintptr_t>(address) % static_cast<std::uintptr_t>(bytes) == 0;
}

/// Whether every head of every token starts on a chunk, and is whole vectors of 8 channels.
template <class Void>
[[nodiscard]] bool has_aligned_rows(const shaped_tensor<Void>& tensor, int width) noexcept {
  return is_multiple(tensor.data, chunk_bytes) && (tensor.strides.token | tensor.strides.head | width) % 8 == 0;
}

/// Whether every row of codes is a run of whole, aligned pieces of so many bytes.
template <class Format>
[[nodiscard]] bool has_aligned_rows(const plane_view<Format>& plane, std::int64_t bytes) noexcept {
  const plane_strides& strides = plane.strides;
  return strides.channel == 1 && is_multiple(plane.codes, bytes) && plane.width % 8 == 0 &&
         (strides.block | strides.head | strides.token | plane.packs()) * std::int64_t{sizeof(*plane.codes)} % bytes ==
             0;
}

}  // namespace kvcache::detail::cuda
