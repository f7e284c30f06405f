#include <kvcache/cuda/detail/split_memory.cuh>

#include "cuda/cuda_device.cuh"

namespace test::split_memory_cases {
namespace {

using kvcache::detail::cuda::split_memory;

__global__ void count_up(int* numbers, int count) {
  for (auto i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) numbers[i] = i;
}

TEST_CASE_METHOD(cuda_device, "a kernel addresses device memory and host memory as one array") {
  constexpr int fast = 1000;
  constexpr int count = 21'000;
  split_memory made(fast * sizeof(int), (count - fast) * sizeof(int));
  split_memory memory = std::move(made);
  auto* const numbers = reinterpret_cast<int*>(memory.data());
  kvcache::detail::cuda::launch(count_up, {.blocks = dim3(1), .threads = 64}, stream(), numbers, count);
  std::vector<int> found = download(std::span(numbers, fast));
  const std::vector<int> slow = download(std::span(numbers + fast, count - fast));
  found.insert(found.end(), slow.begin(), slow.end());
  CHECK(found == run_of(count));
  if (!emulator::is_present()) return;

  CHECK(!emulator::is_mapped_to_host(numbers + fast - 1));
  CHECK(emulator::is_mapped_to_host(numbers + fast));
  kvcache::detail::cuda::launch(count_up, {.blocks = dim3(1), .threads = 64}, stream(), numbers, count);
  memory = {};  // which must wait for that kernel
  context.synchronize();
  CHECK(emulator::mapped_objects() == 0);
}

TEST_CASE_METHOD(cuda_device, "host memory that cannot be had is named, and the device's part is given back") {
  skip_on_a_gpu();
  CHECK_THROWS_WITH(split_memory(4096, std::size_t{32} << 30U), ContainsSubstring("bytes of pinned host memory"));
  CHECK(emulator::mapped_objects() == 0);
}

}  // namespace
}  // namespace test::split_memory_cases
