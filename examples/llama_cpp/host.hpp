#pragma once

#include <ggml-backend.h>

#include <vector>

namespace plugin {

/// What the plug-in uses of the ggml that loaded it. These are looked up and not linked, so that it loads into any
/// build and can say what is wrong, and because a `GGML_BACKEND_DL` build hides its CPU back end from the linker.
struct host {
  ggml_backend_reg_t cpu = nullptr;
  /// ggml asks each of these whether it wants to compute an operation.
  std::vector<ggml_backend_buffer_type_t>* extra_buffer_types = nullptr;
  void (*barrier)(ggml_threadpool*) = nullptr;
};

/// Whether this process has ggml, and ggml a CPU back end.
[[nodiscard]] bool has_cpu_backend() noexcept;

/// Throws, naming the cause, unless this process runs the ggml whose headers the plug-in was built with.
[[nodiscard]] host find_host();

}  // namespace plugin
