// Launches, and the calls through which the code that nvcc generates registers its kernels.

#include <fatbinary_section.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <optional>

#include "emulator/machine/grid.hpp"
#include "emulator/ptx/decode.hpp"
#include "emulator/runtime/stream.hpp"

using namespace emulator;

namespace {

constexpr std::size_t shared_bytes_unasked = 48 << 10;

/// A kernel, which is decoded when it is first needed.
class entry {
 public:
  entry(ptx_module& source, const char* name) : source_(source), name_(name) {}

  const kernel& code() {
    if (!code_) code_ = decode_kernel(source_, name_);
    return *code_;
  }

  /// The limit on its dynamic shared memory, which each device keeps for itself.
  std::size_t& max_dynamic_bytes() {
    return max_dynamic_bytes_.try_emplace(caller.device, shared_bytes_unasked - code().shared_bytes).first->second;
  }

 private:
  ptx_module& source_;
  const char* name_;
  std::optional<kernel> code_;
  std::map<int, std::size_t> max_dynamic_bytes_;
};

struct program {
  std::list<ptx_module> modules;
  std::map<const void*, entry> entries;  ///< By the address of the host function that stands for each.
};

/// Kernels are registered before `main`, and may run after it.
program& loaded() {
  static auto& one = *new program;
  return one;
}

entry& entry_of(const void* function) {
  const auto found = loaded().entries.find(function);
  require(found != loaded().entries.end(), cudaErrorInvalidDeviceFunction);
  return found->second;
}

std::vector<std::byte> pack_parameters(const kernel& code, void* const* arguments) {
  std::vector<std::byte> packed(code.parameter_bytes);
  for (const variable& one : code.variables) {
    if (one.home == space::parameter) std::memcpy(&packed[one.offset], *arguments++, one.bytes);
  }
  return packed;
}

/// The arguments of each `<<<...>>>`, on their way to the launch.
thread_local std::vector<cudaLaunchConfig_t> configurations;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

cudaError_t cudaLaunchKernel(const void* function, dim3 blocks, dim3 threads, void** arguments, size_t shared_bytes,
                             cudaStream_t handle) {
  return call([&] {
    entry& launched = entry_of(function);
    const grid launch{.code = &launched.code(),
                      .blocks = {blocks.x, blocks.y, blocks.z},
                      .threads = {threads.x, threads.y, threads.z},
                      .dynamic_bytes = static_cast<std::uint32_t>(shared_bytes),
                      .device = caller.device,
                      .parameters = pack_parameters(launched.code(), arguments)};
    require(launch.blocks.size() != 0 && blocks.x <= 0x7FFF'FFFF && std::max(blocks.y, blocks.z) <= 0xFFFF &&
                launch.threads.size() != 0 && launch.threads.size() <= launch.code->max_threads && threads.z <= 64,
            cudaErrorInvalidConfiguration);
    require(shared_bytes <= launched.max_dynamic_bytes());
    stream& target = stream::named(handle);
    require(target.device == caller.device, cudaErrorInvalidResourceHandle);
    target.enqueue([launch] { run(launch, finished); });
  });
}

/// A kernel that is allowed to overlap the one before it need not do so.
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id != cudaLaunchAttributeProgrammaticStreamSerialization)
      die(fault("unknown launch attribute"));
  }
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                          config->stream);
}

// Thread blocks run one after another, so none can wait for the others.
cudaError_t cudaLaunchCooperativeKernel(const void* /*function*/, dim3 /*blocks*/, dim3 /*threads*/,
                                        void** /*arguments*/, size_t /*shared_bytes*/, cudaStream_t /*handle*/) {
  return cudaErrorNotSupported;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  return call([&] {
    entry& described = entry_of(function);
    *attributes = {};
    attributes->sharedSizeBytes = described.code().shared_bytes;
    attributes->localSizeBytes = described.code().local_bytes;
    attributes->maxThreadsPerBlock = static_cast<int>(described.code().max_threads);
    attributes->maxDynamicSharedSizeBytes = static_cast<int>(described.max_dynamic_bytes());
    attributes->ptxVersion = settings().ptx_version;
    attributes->binaryVersion = 80;
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return call([&] {
    entry& changed = entry_of(function);
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) fail("unknown function attribute");
    require(0 <= value && value <= settings().shared_bytes_per_block - static_cast<int>(changed.code().shared_bytes));
    changed.max_dynamic_bytes() = static_cast<std::size_t>(value);
  });
}

/// As threads and shared memory limit it. PTX does not say how many registers a kernel will take.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function, int threads,
                                                                   size_t shared_bytes, unsigned /*flags*/) {
  return call([&] {
    entry& sized = entry_of(function);
    require(threads > 0);
    cudaDeviceProp device;
    cudaGetDeviceProperties(&device, caller.device);
    const std::size_t each = sized.code().shared_bytes + shared_bytes + device.reservedSharedMemPerBlock;
    *blocks = std::min({device.maxBlocksPerMultiProcessor, device.maxThreadsPerMultiProcessor / threads,
                        static_cast<int>(device.sharedMemPerMultiprocessor / each)});
    if (shared_bytes > sized.max_dynamic_bytes()) *blocks = 0;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function, int threads,
                                                          size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared_bytes, 0);
}

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(&loaded().modules.emplace_back(static_cast<__fatBinC_Wrapper_t*>(wrapper)->data));
}

void __cudaRegisterFunction(void** handle, const char* function, char* /*device_function*/, const char* name,
                            int /*thread_limit*/, uint3* /*thread*/, uint3* /*block*/, dim3* /*threads*/,
                            dim3* /*blocks*/, int* /*warp_size*/) {
  loaded().entries.try_emplace(function, *reinterpret_cast<ptx_module*>(handle), name);
}

void __cudaRegisterVar(void** /*handle*/, char* /*on_host*/, char* /*on_device*/, const char* /*name*/,
                       int /*is_extern*/, size_t /*bytes*/, int /*is_constant*/, int /*is_global*/) {}
void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
char __cudaInitModule(void** /*handle*/) { return 1; }

unsigned __cudaPushCallConfiguration(dim3 blocks, dim3 threads, size_t shared_bytes, cudaStream_t handle) {
  configurations.push_back({blocks, threads, shared_bytes, handle, nullptr, 0});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* blocks, dim3* threads, size_t* shared_bytes, void* handle) {
  const cudaLaunchConfig_t last = configurations.back();
  configurations.pop_back();
  *blocks = last.gridDim;
  *threads = last.blockDim;
  *shared_bytes = last.dynamicSmemBytes;
  *static_cast<cudaStream_t*>(handle) = last.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* found, const void* function) {
  *found = static_cast<cudaKernel_t>(const_cast<void*>(function));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t function, dim3 blocks, dim3 threads, void** arguments, size_t shared_bytes,
                               cudaStream_t handle) {
  return cudaLaunchKernel(function, blocks, threads, arguments, shared_bytes, handle);
}

}  // extern "C"

// NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
