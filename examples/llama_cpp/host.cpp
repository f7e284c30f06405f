#include "host.hpp"

#include <dlfcn.h>
#include <ggml-backend-impl.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace plugin {
namespace {

template <class Function>
Function* find(const char* name, void* library = RTLD_DEFAULT) {
  void* const address = dlsym(library, name);
  if (address == nullptr) {
    throw std::runtime_error(std::string("this program does not export ") + name +
                             ": it must be a llama.cpp built with BUILD_SHARED_LIBS=ON");
  }
  return reinterpret_cast<Function*>(address);
}

/// Returns a handle, never to be closed, to the library that has this address.
void* keep_loaded(const void* address) {
  Dl_info file{};
  dladdr(address, &file);
  return dlopen(file.dli_fname, RTLD_NOW | RTLD_NOLOAD);
}

/// A source without git history has no commit, and is then known by its version and the layout of its types.
void check_revision() {
  constexpr std::size_t object_header_bytes = 32;
  const std::string_view built_for = BUILT_FOR_COMMIT;
  const std::string commit = find<const char*()>("ggml_commit")();
  const std::string version = find<const char*()>("ggml_version")();
  const std::string hash = commit.substr(0, commit.find('-'));  // without "-dirty"
  const bool has_commit = built_for != "unknown";
  if ((has_commit ? built_for.starts_with(hash) : version.substr(0, version.find('-')) == BUILT_FOR_VERSION) &&
      find<std::size_t()>("ggml_tensor_overhead")() == sizeof(ggml_tensor) + object_header_bytes &&
      find<const char*(ggml_op)>("ggml_op_name")(GGML_OP_FLASH_ATTN_EXT) == std::string_view("FLASH_ATTN_EXT"))
    return;
  throw std::runtime_error("it was built for ggml " BUILT_FOR_VERSION " at commit " +
                           std::string(built_for.substr(0, 7)) + ", but this is ggml " + version + " at commit " +
                           commit + ". Build it again, with LLAMA_CPP_SOURCE set to this llama.cpp's source");
}

}  // namespace

bool has_cpu_backend() noexcept {
  void* const by_name = dlsym(RTLD_DEFAULT, "ggml_backend_reg_by_name");
  return by_name != nullptr && reinterpret_cast<decltype(&ggml_backend_reg_by_name)>(by_name)("CPU") != nullptr;
}

host find_host() {
  check_revision();
  ggml_backend_reg* const cpu = find<ggml_backend_reg_t(const char*)>("ggml_backend_reg_by_name")("CPU");
  if (cpu == nullptr) throw std::runtime_error("ggml's CPU back end must be loaded first");
  if (cpu->api_version != GGML_BACKEND_API_VERSION)
    throw std::runtime_error("it was built for another version of ggml's back-end interface");

  void* const library = keep_loaded(reinterpret_cast<void*>(cpu->iface.get_name));
  keep_loaded(reinterpret_cast<void*>(&find_host));  // ggml keeps the hook even if it unloads the back end
  return {.cpu = cpu,
          .extra_buffer_types = &find<std::vector<ggml_backend_buffer_type_t>&()>(
              "_Z39ggml_backend_cpu_get_extra_buffer_typesv", library)(),
          .barrier = find<void(ggml_threadpool*)>("ggml_barrier", library)};
}

}  // namespace plugin
