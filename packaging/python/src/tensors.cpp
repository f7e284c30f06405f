#include "tensors.hpp"

#include <algorithm>
#include <utility>

namespace kvcache::python {
namespace {

using detail::fail;
using nb::dlpack::dtype;
using nb::dlpack::dtype_code;

constexpr dtype float16_type{static_cast<std::uint8_t>(dtype_code::Float), 16, 1};
constexpr dtype bfloat16_type{static_cast<std::uint8_t>(dtype_code::Bfloat), 16, 1};

std::string name_of(dtype type) {
  constexpr const char* kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  return (type.code < std::size(kinds) ? kinds[type.code] : "float") + std::to_string(type.bits);
}

std::string name_of(int device_type, int index) {
  if (device_type == nb::device::cpu::value) return "the CPU";
  if (device_type == nb::device::cuda::value) return "cuda:" + std::to_string(index);
  return "a device of DLPack's type " + std::to_string(device_type);
}

std::string name_of(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : ", ") + (size < 0 ? "any" : std::to_string(size));
  return "[" + text + "]";
}

template <class T>
output_tensor tensor_of(void* data, std::int64_t elements, tensor_strides strides) {
  return {std::span(static_cast<T*>(data), static_cast<std::size_t>(elements)), strides};
}

}  // namespace

array::array(nb::handle object, const char* name, device place, access use) : name_(name), use_(use) {
  if (object.is_none()) return;
  if (nb::ndarray<> writable; use == access::write && nb::try_cast(object, writable, false)) {
    values_ = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(object, values_, false)) {
    const std::string message = std::string(name) + " must be a tensor that DLPack can share, and this " +
                                nb::inst_name(object).c_str() + " is not";
    throw nb::type_error(message.c_str());
  } else if (use == access::write) {
    fail(name, " is read-only");
  }

  const int type = values_.device_type();
  const bool is_on_host = place.cuda_index == device::host;
  const bool is_there = is_on_host ? type == nb::device::cpu::value || type == nb::device::cuda_host::value
                                   : type == nb::device::cuda::value && values_.device_id() == place.cuda_index;
  if (!is_there) {
    fail(name, " is on ", name_of(type, values_.device_id()), ", but the cache is on ",
         name_of(is_on_host ? nb::device::cpu::value : nb::device::cuda::value, place.cuda_index));
  }
  detail::require(reinterpret_cast<std::uintptr_t>(data()) % std::max<std::size_t>(values_.itemsize(), 1) == 0, name,
                  " is not aligned to its elements");
}

output_tensor array::tensor(std::int64_t tokens, std::int64_t heads, std::int64_t channels) const {
  if (is_missing()) return {};
  check_floats();
  check_shape({tokens, heads, channels});
  if (values_.size() == 0) return {};

  // A dimension of 1 may have any stride.
  const std::int64_t head = size(1) > 1 ? values_.stride(1) : size(2);
  const std::int64_t token = size(0) > 1 ? values_.stride(0) : size(1) * head;
  const bool heads_are_apart = head >= size(2) && token >= (size(1) - 1) * head + size(2);
  const bool tokens_are_apart = token >= size(2) && head >= (size(0) - 1) * token + size(2);
  if ((size(2) > 1 && values_.stride(2) != 1) || head <= 0 || token <= 0 ||
      (use_ == access::write && !heads_are_apart && !tokens_are_apart)) {
    fail(name_, " has the strides ", values_.stride(0), ", ", values_.stride(1), " and ", values_.stride(2),
         ", but its channels must be packed, and its tokens and heads ",
         use_ == access::write ? "must not overlap" : "must go forwards");
  }
  return floats((size(0) - 1) * token + (size(1) - 1) * head + size(2), {token, head});
}

output_tensor array::matrix(std::int64_t tokens, std::int64_t channels) const {
  if (is_missing()) return {};
  check_floats();
  check_packed(values_.dtype(), {tokens, channels});
  return values_.size() == 0 ? output_tensor() : floats(tokens * channels, {channels, channels});
}

output_tensor array::floats(std::int64_t elements, tensor_strides strides) const {
  if (values_.dtype() == float16_type) return tensor_of<half>(data(), elements, strides);
  if (values_.dtype() == bfloat16_type) return tensor_of<bfloat16>(data(), elements, strides);
  return tensor_of<float>(data(), elements, strides);
}

void array::check_floats() const {
  const dtype type = values_.dtype();
  if (type != nb::dtype<float>() && type != float16_type && type != bfloat16_type)
    fail(name_, " must be of float32, float16 or bfloat16, not ", name_of(type));
}

void array::check_shape(std::initializer_list<std::int64_t> shape) const {
  const std::span<const std::int64_t> own(values_.shape_ptr(), values_.ndim());
  const auto suits = [](std::int64_t wanted, std::int64_t found) { return wanted == any_size || wanted == found; };
  if (!std::equal(shape.begin(), shape.end(), own.begin(), own.end(), suits))
    fail(name_, " has the shape ", name_of(own), ", but must be ", name_of({shape.begin(), shape.size()}));
}

void array::check_packed(dtype type, std::initializer_list<std::int64_t> shape) const {
  if (values_.dtype() != type) fail(name_, " must be of ", name_of(type), ", not ", name_of(values_.dtype()));
  check_shape(shape);
  std::int64_t stride = 1;
  for (std::size_t dimension = shape.size(); dimension-- > 0 && values_.size() != 0; stride *= size(dimension))
    detail::require(size(dimension) == 1 || values_.stride(dimension) == stride, name_, " must be contiguous");
}

}  // namespace kvcache::python
