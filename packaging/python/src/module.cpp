#include "module.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <kvcache/core/error.hpp>
#include <kvcache/core/version.hpp>
#include <map>
#include <string>
#include <vector>

NB_MODULE(_core, module) {  // NOLINT: the macro's own names and parameters
  using namespace kvcache::python;
  nb::set_leak_warnings(false);  // a program that exits need not have dropped its caches
  const nb::exception<kvcache::usage_error> usage_error(module, "UsageError", PyExc_ValueError);
  bind_values(module);
  bind_contexts(module);
  bind_cache(module);
  bind_kernels(module);
  bind_sizing(module);

  std::vector<std::string> components;
  std::map<std::string, std::string> missing;
#ifdef KVCACHE_WITHOUT_TIERS
  missing["tiers"] = KVCACHE_WITHOUT_TIERS;
#else
  components.emplace_back("tiers");
  bind_tiers(module);
#endif
#ifdef KVCACHE_WITHOUT_REMOTE
  missing["remote"] = KVCACHE_WITHOUT_REMOTE;
#else
  components.emplace_back("remote");
#endif
#ifdef KVCACHE_WITHOUT_CUDA
  missing["cuda"] = KVCACHE_WITHOUT_CUDA;
#else
  components.emplace_back("cuda");
  bind_cuda(module);
#endif

  module.attr("version") = std::string(kvcache::version);
  module.def("components", [components] { return components; }, "Which of tiers, remote and cuda were built in.");
  module.def(
      "why_missing",
      [missing](const std::string& component) {
        kvcache::detail::require(missing.contains(component), component, " is not a component that is missing");
        return "this kvcache has no " + component + ", since " + missing.at(component);
      },
      "component"_a, "Why a component was left out, and what to do about it.");
}
