// The entry point. It registers a back end with no devices, and a hook that ggml's CPU back end consults before each
// operation. A device of our own would split the graph, and make llama.cpp turn flash attention off.

#include <ggml-backend-impl.h>
#include <traits.h>

#include <atomic>
#include <cstdio>
#include <exception>
#include <kvcache/core/version.hpp>
#include <kvcache/cpu/thread_team.hpp>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "flash_attention.hpp"
#include "host.hpp"

// ggml's own definitions are in a library that the plug-in does not link.
ggml::cpu::tensor_traits::~tensor_traits() = default;
ggml::cpu::extra_buffer_type::~extra_buffer_type() = default;

namespace plugin {
namespace {

/// To standard error, where llama.cpp's log goes. Through ggml's logger, the server would hide it by default.
void log(const char* message, const char* detail) noexcept {
  static_cast<void>(std::fprintf(stderr, "kvcache: %s%s\n", message, detail));
}

/// What the threads that compute one graph share.
struct graph_state {
  explicit graph_state(int threads) : team(threads), cpu(team) {}

  kvcache::thread_team team;
  kvcache::cpu_context cpu;
  flash_attention attention;
  bool has_computed = false;
};

/// The states of the graphs that one thread starts, by their number of threads, which differs for prompts and decoding.
struct thread_states {
  std::unique_ptr<std::map<int, graph_state>> by_threads = std::make_unique<std::map<int, graph_state>>();
  bool is_in_use = false;

  /// A signal handler may call `exit` while other threads are at work, as llama-server's does.
  ~thread_states() {
    if (is_in_use) static_cast<void>(by_threads.release());  // NOLINT(bugprone-unused-return-value)
  }
};

// NOLINTNEXTLINE(misc-multiple-inheritance): both are ggml's interfaces
class attention_hook final : public ggml::cpu::extra_buffer_type, public ggml::cpu::tensor_traits {
 public:
  explicit attention_hook(const host& ggml) : barrier_(ggml.barrier) {}

  bool supports_op(ggml_backend_dev_t /*device*/, const ggml_tensor* /*op*/) override { return false; }
  tensor_traits* get_tensor_traits(const ggml_tensor* op) override {
    return flash_attention::serves(*op) ? this : nullptr;
  }
  /// ggml plans its own working memory, so that it can take over.
  bool work_size(int /*threads*/, const ggml_tensor* /*op*/, std::size_t& /*bytes*/) override { return false; }

  /// Each of the graph's threads calls this. If they return false, ggml computes the operation.
  bool compute_forward(ggml_compute_params* params, ggml_tensor* op) noexcept override {
    if (wants_reference(*params) || params->wsize < sizeof(void*)) return false;
    thread_states* own = nullptr;
    graph_state* state = nullptr;
    if (params->ith == 0) {  // the thread that started the graph, so contexts that run at once have a state each
      attempt([&] {
        thread_local thread_states states;
        state = &states.by_threads->try_emplace(params->nth, params->nth).first->second;
        (own = &states)->is_in_use = true;
      });
    }
    state = broadcast(*params, state);
    if (state != nullptr) {
      state->team.run(params->nth,
                      [&] { state->has_computed = attempt([&] { state->attention.compute(state->cpu, *op); }); });
    }
    if (own != nullptr) own->is_in_use = false;
    if (state != nullptr && state->has_computed) return true;
    barrier_(params->threadpool);  // ggml is about to overwrite the address of the state
    return false;
  }

 private:
  /// ggml's tests ask for its plainest code, to compare with. Older revisions cannot.
  static bool wants_reference(const auto& params) {
    if constexpr (requires { params.use_ref; }) return params.use_ref;
    return false;
  }

  /// Gives every thread the first one's `state`, through ggml's working memory.
  graph_state* broadcast(const ggml_compute_params& params, graph_state* state) const noexcept {
    auto** const shared = static_cast<graph_state**>(params.wdata);
    if (params.ith == 0) *shared = state;
    barrier_(params.threadpool);
    return *shared;
  }

  /// No exception may reach ggml, which is C.
  bool attempt(const auto& work) noexcept {
    try {
      work();
      return true;
    } catch (const std::exception& error) {
      if (!has_warned_.exchange(true)) log("left attention to ggml, because ", error.what());
      return false;
    }
  }

  void (*barrier_)(ggml_threadpool*);
  std::atomic<bool> has_warned_ = false;
};

void install_hook(const host& ggml) {
  // The model loader tries to put weights in each extra buffer type, from a list that is copied on first use. Ours
  // has no buffers, so it must not be in that copy.
  const auto list_for_weights = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml.cpu->iface.get_proc_address(ggml.cpu, "ggml_backend_dev_get_extra_bufts"));
  list_for_weights(ggml.cpu->iface.get_device(ggml.cpu, 0));

  static ggml_backend_buffer_type holder{};
  holder.context = static_cast<ggml::cpu::extra_buffer_type*>(new attention_hook(ggml));  // outlives `exit`
  ggml.extra_buffer_types->push_back(&holder);
}

ggml_backend_reg_t start() noexcept {
  try {
    const kvcache::instruction_set instructions = kvcache::best_instruction_set();
    if (instructions == kvcache::instruction_set::portable)
      throw std::runtime_error("without AVX2 or NEON, ggml's own attention is as fast");
    const std::string details = std::string(kvcache::version) + ", " + std::string(name_of(instructions));
    install_hook(find_host());
    log("computing flash attention on the CPU: version ", details.c_str());
  } catch (const std::exception& error) {
    log("the plug-in is off, because ", error.what());
    return nullptr;
  }
  static ggml_backend_reg registration{};
  registration.api_version = GGML_BACKEND_API_VERSION;
  registration.iface.get_name = [](ggml_backend_reg_t) { return "kvcache"; };
  registration.iface.get_device_count = [](ggml_backend_reg_t) { return std::size_t{0}; };
  return &registration;
}

}  // namespace
}  // namespace plugin

/// llama.cpp may load the library more than once.
extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg* const registration = plugin::start();
  return registration;
}

namespace {

/// A llama.cpp that links its CPU back end reads `GGML_BACKEND_PATH` in few of its programs. There, `LD_PRELOAD` works.
[[gnu::constructor]] void start_if_preloaded() {
  if (plugin::has_cpu_backend()) ggml_backend_init();
}

}  // namespace
