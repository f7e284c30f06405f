#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <memory>

namespace kvcache::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

void bind_values(nb::module_& module);
void bind_contexts(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_sizing(nb::module_& module);
void bind_tiers(nb::module_& module);
void bind_cuda(nb::module_& module);

// These are defined only with CUDA.
int current_cuda_device();
std::shared_ptr<std::byte> pinned_memory(std::size_t bytes);

}  // namespace kvcache::python
