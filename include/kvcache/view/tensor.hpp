#pragma once

#include <concepts>
#include <cstdint>
#include <iterator>
#include <span>
#include <type_traits>

#include "kvcache/core/error.hpp"
#include "kvcache/core/float16.hpp"

namespace kvcache {

/// Strides in elements, not bytes. 0 means densely packed. The channels of a head are always contiguous.
struct tensor_strides {
  std::int64_t token = 0;
  std::int64_t head = 0;
};

namespace detail {

enum class element_type : std::uint8_t { none, f32, f16, bf16 };

template <class T>
inline constexpr element_type element_type_of = element_type::none;
template <>
inline constexpr element_type element_type_of<float> = element_type::f32;
template <>
inline constexpr element_type element_type_of<half> = element_type::f16;
template <>
inline constexpr element_type element_type_of<bfloat16> = element_type::bf16;

template <class Range>
using element_of = std::remove_cvref_t<decltype(*std::data(std::declval<Range&>()))>;

/// A tensor whose shape is known and checked, as kernels use it.
template <class Void>
struct shaped_tensor {
  Void* data = nullptr;
  element_type type = element_type::none;
  tensor_strides strides{};
  std::int64_t tokens = 0;  ///< The number of tokens that the tensor has room for.

  /// Calls `visitor` with a typed pointer to one head's channels.
#ifdef __NVCC__  // Lets host code pass a host-only visitor, and device code a device-only one.
#pragma nv_exec_check_disable
#endif
  template <class Visitor>
  KVCACHE_HOST_DEVICE void visit(std::int64_t token, int head, const Visitor& visitor) const {
    const std::int64_t offset = token * strides.token + head * strides.head;
    if (type == element_type::f32) {
      visitor(as<float>() + offset);
    } else if (type == element_type::f16) {
      visitor(as<half>() + offset);
    } else {
      visitor(as<bfloat16>() + offset);
    }
  }

  [[nodiscard]] KVCACHE_HOST_DEVICE float get(std::int64_t token, int head, int channel) const noexcept {
    float value = 0;
    visit(token, head, [&](const auto* values) { value = static_cast<float>(values[channel]); });
    return value;
  }
  KVCACHE_HOST_DEVICE void set(std::int64_t token, int head, int channel, float value) const noexcept {
    visit(token, head, [&]<class T>(T* values) { values[channel] = T(value); });
  }

 private:
  template <class T>
  [[nodiscard]] KVCACHE_HOST_DEVICE auto* as() const noexcept {
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(data);
  }
};

/// An engine's array [token][head][channel] of float, `half` or `bfloat16`. The layer gives its shape.
template <class Void>
class basic_tensor {
 public:
  basic_tensor() = default;

  /// From a vector, an array or a span.
  template <class Range>
    requires std::ranges::borrowed_range<Range> && (element_type_of<element_of<Range>> != element_type::none) &&
                 std::convertible_to<decltype(std::data(std::declval<Range&>())), Void*>
  basic_tensor(Range&& values, tensor_strides strides = {}) noexcept
      : data_(std::data(values)),
        size_(std::ssize(values)),
        strides_(strides),
        type_(element_type_of<element_of<Range>>) {}

  /// An output may be read as an input.
  template <std::same_as<void> Other>
    requires std::is_const_v<Void>
  basic_tensor(const basic_tensor<Other>& other) noexcept
      : data_(other.data_), size_(other.size_), strides_(other.strides_), type_(other.type_) {}

  /// Applies a shape to the tensor. Throws unless the tensor holds at least `tokens` tokens of `heads` × `width`
  /// elements. The error calls the tensor `name`.
  friend shaped_tensor<Void> shaped(const basic_tensor& tensor, const char* name, std::int64_t tokens, int heads,
                                    int width) {
    constexpr std::int64_t longest_stride = std::int64_t{1} << 48U;
    tensor_strides strides = tensor.strides_;
    require(0 <= strides.token && 0 <= strides.head && strides.head <= longest_stride, "the strides of ", name, " (",
            strides.token, " and ", strides.head, ") must be between 0 and ", longest_stride);
    if (strides.head == 0) strides.head = width;
    if (strides.token == 0) strides.token = heads * strides.head;
    const std::int64_t spare = tensor.size_ - ((heads - 1) * strides.head + width);
    const std::int64_t room = spare < 0 ? 0 : spare / strides.token + 1;
    require(room >= tokens, name, " has ", tensor.size_, " elements, too few for ", tokens, " tokens of ", heads,
            " heads of ", width);
    return {tensor.data_, tensor.type_, strides, room};
  }

  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }

 private:
  friend class basic_tensor<const void>;

  Void* data_ = nullptr;
  std::int64_t size_ = 0;
  tensor_strides strides_;
  element_type type_ = element_type::none;
};

/// The tensors of a layer's two planes, which `write` takes and `gather` fills.
template <class Void>
struct plane_tensors {
  shaped_tensor<Void> first;
  shaped_tensor<Void> second;
};

template <class Layer, class Void>
[[nodiscard]] plane_tensors<Void> check_planes(const Layer& layer, std::int64_t tokens, const basic_tensor<Void>& first,
                                               const basic_tensor<Void>& second) {
  constexpr bool is_latent = Layer::storage::is_latent;
  const auto shaped_first =
      shaped(first, is_latent ? "the latent tensor" : "the key tensor", tokens, layer.kv_heads, layer.first.width);
  if (layer.second.width == 0) return {shaped_first, {}};  // there is no rotary part
  return {shaped_first, shaped(second, is_latent ? "the rotary tensor" : "the value tensor", tokens, layer.kv_heads,
                               layer.second.width)};
}

}  // namespace detail

using input_tensor = detail::basic_tensor<const void>;
using output_tensor = detail::basic_tensor<void>;

}  // namespace kvcache
