// Tests the emulator. Runs a sound program, and then the same one with the named bug, which must be noticed.

#include <algorithm>
#include <cstdio>
#include <kvcache/cuda/hardware.cuh>
#include <kvcache/cuda/runtime.cuh>
#include <string_view>
#include <vector>

namespace {

using namespace kvcache::detail::cuda;

constexpr int threads = 64;
constexpr int count = 4 * threads;
std::string_view planted;

int unless_planted(std::string_view bug) { return planted == bug ? 0 : 1; }
int if_planted(std::string_view bug) { return 1 - unless_planted(bug); }

/// Gives each thread the first float that its mirror image copied, by way of its neighbour in the warp.
// NOLINTNEXTLINE(readability-static-definition-in-anonymous-namespace)
__global__ void mirror(const float* input, float* output) {
  __shared__ float passed[threads];
  auto* staged = static_cast<float*>(shared_memory());
  const std::ptrdiff_t me = threadIdx.x;

  if (me != 5 || unless_planted("stale_shared_memory") != 0)
    copy_async(staged + 4 * (me + if_planted("dynamic_overrun")), input + 4 * me + if_planted("misaligned_copy"), 16);
  if (unless_planted("missing_commit") != 0) commit_copies();
  if (unless_planted("missing_wait") != 0) await_copies<0>();
  if (planted != "missing_barrier" && (me < 40 || planted != "divergent_barrier")) __syncthreads();

  passed[me + if_planted("static_overrun")] = staged[4 * (threads - 1 - (me ^ 1))];
  if (planted != "missing_warp_barrier" && (me != 3 || planted != "divergent_warp")) __syncwarp();
  output[me + if_planted("global_overrun")] = passed[me ^ 1];
  __syncthreads();
  passed[me] = 0;
}

bool is_right() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  const auto staging = allocate_pinned<float>(count);
  const auto input = allocate_on_device<float>(count);
  const auto output = allocate_on_device<float>(threads);
  const event copied = make_event();

  for (std::size_t i = 0; i < count; ++i) staging[i] = static_cast<float>(i);
  cudaMemcpyAsync(input.get(), staging.get(), count * sizeof(float), cudaMemcpyHostToDevice, stream);
  cudaEventRecord(copied.get(), stream);
  if (planted != "reused_staging") cudaEventSynchronize(copied.get());
  std::fill_n(staging.get(), count, 0.0F);

  launch(mirror, {.blocks = dim3(1), .threads = threads, .shared_bytes = count * sizeof(float)},
         planted == "wrong_stream" ? nullptr : stream, input.get(), output.get());
  std::vector<float> found(threads);
  cudaMemcpyAsync(found.data(), output.get(), threads * sizeof(float), cudaMemcpyDeviceToHost, stream);
  if (planted == "host_reads_device") found[0] = output[0];
  cudaStreamDestroy(stream);

  for (std::size_t i = 0; i < threads; ++i) {
    if (found[i] != static_cast<float>(4 * (threads - 1 - i))) return false;
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 || !is_right()) return 2;
  std::fputs("the sound program passes\n", stderr);
  planted = argv[1];
  std::fputs(is_right() ? "unnoticed\n" : "wrong result\n", stderr);
}
