// The CUDA context.

#include <kvcache/cuda/cuda_context.cuh>
#include <kvcache/tier/cuda.cuh>

#include "handles.hpp"

namespace kvcache::python {
namespace {

struct cuda_handle : context_handle {
  explicit cuda_handle(std::uintptr_t stream) : context(stream_of(stream)) { cuda = &context; }

  [[nodiscard]] locked<cuda_context> use() { return {lock(mutex), &context}; }

  cuda_context context;
};

void synchronize(cuda_handle& self) {
  const auto context = self.use();
  const nb::gil_scoped_release released;
  context->synchronize();
}

}  // namespace

int current_cuda_device() { return detail::cuda::current_device(); }

std::shared_ptr<std::byte> pinned_memory(std::size_t bytes) { return pinned_bytes(bytes); }

void bind_cuda(nb::module_& module) {
  const nb::exception<cuda_error> error(module, "CudaError", PyExc_RuntimeError);
  nb::class_<cuda_handle, context_handle>(module, "CudaContext", "A stream of the current device, for the kernels.")
      .def(nb::init<std::uintptr_t>(), "stream"_a = 0,
           "`stream` is an address, such as `torch.cuda.current_stream().cuda_stream`. Tensors must be ready on it.")
      .def("stream", [](cuda_handle& self) { return reinterpret_cast<std::uintptr_t>(self.use()->stream()); })
      .def(
          "set_stream", [](cuda_handle& self, std::uintptr_t stream) { self.use()->set_stream(stream_of(stream)); },
          "stream"_a, "The caller orders the new stream after the old one's work.")
      .def("synchronize", synchronize, "Waits for the stream, and raises whatever went wrong in it.");
}

}  // namespace kvcache::python
