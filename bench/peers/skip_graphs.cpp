// Preloaded into llama-bench, this skips the first SKIPPED_GRAPHS graphs, which fill the cache before the clock starts
// and would take an hour at 32K tokens. The cache then holds zeros, which take as long to read as any other numbers.

#include <dlfcn.h>

#include <cstdlib>
#include <string>

extern "C" int ggml_backend_sched_graph_compute_async(void* scheduler, void* graph) {
  using function = decltype(&ggml_backend_sched_graph_compute_async);
  static const auto compute = reinterpret_cast<function>(dlsym(RTLD_NEXT, "ggml_backend_sched_graph_compute_async"));
  static const char* const setting = std::getenv("SKIPPED_GRAPHS");
  static int to_skip = setting == nullptr ? 0 : std::stoi(setting);
  if (to_skip == 0) return compute(scheduler, graph);
  --to_skip;
  return 0;
}
