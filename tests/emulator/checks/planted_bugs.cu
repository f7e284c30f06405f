// Runs a sound program, and then the same one with the named bug, which the emulator must notice.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <string_view>
#include <vector>

namespace {

constexpr unsigned threads = 64;
constexpr unsigned count = 4 * threads;

/// A bug's name, as a kernel can take it.
struct bug {
  char name[32];

  [[nodiscard]] __host__ __device__ bool is(const char* other) const {
    for (const char* own = name; *own == *other; ++own, ++other) {
      if (*own == '\0') return true;
    }
    return false;
  }

  [[nodiscard]] __host__ __device__ unsigned one_if(const char* other) const { return is(other) ? 1 : 0; }
};

__device__ void copy_async(const bug& planted, float* to, const float* from) {
  const auto target = static_cast<std::uint32_t>(__cvta_generic_to_shared(to));
  if (planted.is("asm_short_copy")) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, 0;" ::"r"(target), "l"(from) : "memory");
  } else if (planted.is("asm_generic_address")) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"l"(to), "l"(from) : "memory");
  } else if (planted.is("asm_misaligned_offset")) {
    asm volatile("cp.async.ca.shared.global [%0+8], [%1], 16;" ::"r"(target), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(target), "l"(from) : "memory");
  }
  if (!planted.is("missing_commit")) asm volatile("cp.async.commit_group;" ::: "memory");
  if (planted.is("asm_early_wait")) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
  } else if (!planted.is("missing_wait")) {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
  }
}

/// Takes the value of lane ^ 2.
__device__ float trade(const bug& planted, float value) {
  if (planted.is("asm_wrong_shuffle")) {
    asm volatile("shfl.sync.down.b32 %0, %0, 2, 31, -1;" : "+f"(value));
  } else if (planted.is("asm_wrong_mask")) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, 2, 31, 0xFFFF;" : "+f"(value));
  } else if (threadIdx.x != 3 || !planted.is("divergent_shuffle")) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, 2, 31, -1;" : "+f"(value));
  }
  return value;
}

/// Gives each thread the first float that its mirror image copied, by way of every kind of memory.
__global__ void mirror(const __grid_constant__ bug planted, const float* input, float* scratch, float* output) {
  extern __shared__ float4 dynamic[];
  __shared__ float passed[threads];
  auto* staged = reinterpret_cast<float*>(dynamic);
  const unsigned me = threadIdx.x;

  if (me != 5 || !planted.is("stale_shared_memory"))
    copy_async(planted, staged + 4 * (me + planted.one_if("dynamic_overrun")),
               input + 4 * me + planted.one_if("misaligned_copy"));
  if (!planted.is("missing_barrier")) __syncthreads();

  const auto* pair =
      reinterpret_cast<const float2*>(staged + 4 * (threads - 1 - (me ^ 7)) + planted.one_if("misaligned_load"));
  const float2 loaded = *pair;
  passed[me + planted.one_if("static_overrun")] = fminf(loaded.x, loaded.y);
  if (!planted.is("missing_warp_barrier")) __syncwarp();

  volatile float own[4];
  if (!planted.is("stale_local_memory")) own[me % 4 + planted.one_if("local_overrun")] = trade(planted, passed[me ^ 1]);
  if (!planted.is("early_overwrite")) __syncwarp();
  passed[me] = -1;

  if (!planted.is("stale_global_memory")) scratch[me] = own[me % 4];
  if (!planted.is("global_race")) __syncwarp();
  auto* bytes = reinterpret_cast<char*>(output + me + planted.one_if("global_overrun"));
  *reinterpret_cast<float*>(bytes + planted.one_if("misaligned_store")) = scratch[me ^ 4];

  if (me != 3 || !planted.is("divergent_warp")) __syncwarp();
  if (me < 32 || !planted.is("divergent_barrier")) __syncthreads();
}

__device__ unsigned tickets = 0;

/// Writes the same as `mirror`, but only if the warps of the grid take their tickets in order.
__global__ void take_turns(float* output) {
  if (threadIdx.x % 32 != 0) return;
  const unsigned warp = blockIdx.x + threadIdx.x / 32;
  output[warp] = static_cast<float>(4 * (threads - 1 - atomicAdd(&tickets, 1)));
}

// Sound PTX that the emulator does not know.
__global__ void with_unknown_opcode() { asm volatile("pmevent 1;"); }
__global__ void with_unknown_modifier(unsigned* word) { asm("prmt.b32.rc8 %0, %0, 0, 0;" : "+r"(*word)); }

float* allocate(std::size_t floats) {
  float* memory = nullptr;
  cudaMalloc(&memory, floats * sizeof(float));
  return memory;
}

bool is_right(const bug& planted) {
  cudaStream_t stream = nullptr;
  cudaEvent_t copied = nullptr;
  float* staging = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaEventCreate(&copied);
  cudaMallocHost(&staging, count * sizeof(float));
  float* input = allocate(count);
  float* output = allocate(threads);
  cudaSetDevice(planted.is("other_device") ? 1 : 0);
  float* scratch = allocate(threads);
  cudaSetDevice(0);
  if (planted.is("freed_memory")) cudaFree(scratch);

  for (unsigned i = 0; i < count; ++i) staging[i] = static_cast<float>(i);
  cudaMemcpyAsync(input, staging, count * sizeof(float), cudaMemcpyHostToDevice, stream);
  cudaEventRecord(copied, stream);
  if (!planted.is("reused_staging")) cudaEventSynchronize(copied);
  std::fill_n(staging, count, 0.0F);

  if (planted.is("asm_unknown_opcode")) with_unknown_opcode<<<1, 1>>>();
  if (planted.is("asm_unknown_modifier")) with_unknown_modifier<<<1, 1>>>(nullptr);
  mirror<<<1, threads, count * sizeof(float), planted.is("wrong_stream") ? nullptr : stream>>>(planted, input, scratch,
                                                                                               output);
  if (planted.is("ordered_blocks")) take_turns<<<threads, 1, 0, stream>>>(output);
  if (planted.is("ordered_warps")) take_turns<<<1, 1024, 0, stream>>>(output);
  std::vector<float> found(threads);
  cudaMemcpyAsync(found.data(), output, threads * sizeof(float), cudaMemcpyDeviceToHost, stream);
  if (planted.is("host_reads_device")) found[0] = output[0];

  for (unsigned i = 0; i < threads; ++i) {
    if (found[i] != static_cast<float>(4 * (threads - 1 - i))) return false;
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  bug planted{};
  if (argc != 2 || !is_right(planted)) return 2;
  std::string_view(argv[1]).copy(planted.name, sizeof planted.name - 1);
  std::fputs("the sound program passes\n", stderr);
  std::fputs(is_right(planted) ? "unnoticed\n" : "wrong result\n", stderr);
}
