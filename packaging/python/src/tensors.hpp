#pragma once

#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <kvcache/view/tensor.hpp>
#include <span>
#include <string>

#include "module.hpp"

namespace kvcache::python {

/// The CPU, or a CUDA device.
struct device {
  static constexpr int host = -1;
  int cuda_index = host;
};

/// An argument that came by DLPack or the buffer protocol. It keeps the memory alive, and never copies it. Each way to
/// read it checks the type, the shape and the strides, and throws an error that names the argument.
class array {
 public:
  enum class access : std::uint8_t { read, write };
  /// Stands for a dimension that may have any size.
  static constexpr std::int64_t any_size = -1;

  /// `None` gives one that is missing, which reads as empty.
  array(nb::handle object, const char* name, device place, access use = access::read);

  [[nodiscard]] bool is_missing() const noexcept { return !values_.is_valid(); }
  [[nodiscard]] std::int64_t size(std::size_t dimension) const noexcept { return values_.shape_ptr()[dimension]; }

  /// As [token][head][channel], of float32, float16 or bfloat16.
  [[nodiscard]] output_tensor tensor(std::int64_t tokens, std::int64_t heads, std::int64_t channels) const;

  /// As [token][channel], packed, of the same types.
  [[nodiscard]] output_tensor matrix(std::int64_t tokens, std::int64_t channels) const;

  /// As one packed run.
  template <class T>
  [[nodiscard]] std::span<T> packed(std::initializer_list<std::int64_t> shape) const {
    if (is_missing()) return {};
    check_packed(nb::dtype<T>(), shape);
    return {static_cast<T*>(data()), values_.size()};
  }

 private:
  [[nodiscard]] void* data() const noexcept { return const_cast<void*>(values_.data()); }
  [[nodiscard]] output_tensor floats(std::int64_t elements, tensor_strides strides) const;
  void check_floats() const;
  void check_shape(std::initializer_list<std::int64_t> shape) const;
  void check_packed(nb::dlpack::dtype type, std::initializer_list<std::int64_t> shape) const;

  nb::ndarray<nb::ro> values_;
  const char* name_;
  access use_;
};

}  // namespace kvcache::python
