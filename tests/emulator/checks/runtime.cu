// The runtime's rules. Cases that need the emulator's counts or its second device skip on a GPU.

#include <thread>

#include "emulator/checks/expectations.cuh"
#include "emulator/emulator.hpp"

namespace test {

namespace {

struct runtime {
  decltype(make_pinned<unsigned>()) word = make_pinned<unsigned>();
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;

  runtime() {
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaEventCreate(&event);
  }
  runtime(const runtime&) = delete;
  runtime& operator=(const runtime&) = delete;
  ~runtime() {
    cudaEventDestroy(event);
    cudaStreamDestroy(stream);
    cudaGetLastError();
  }

  static void skip_on_a_gpu() {
    if (!emulator::is_present()) SKIP("this needs the emulator");
  }

  /// How a capture in global mode ends, if meanwhile another thread, in `mode`, makes a call.
  template <class Call>
  [[nodiscard]] cudaError_t capture_beside(cudaStreamCaptureMode mode, Call call) const {
    REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
    std::thread([&] {
      cudaThreadExchangeStreamCaptureMode(&mode);
      call();
    }).join();
    cudaGraph_t graph = nullptr;
    const cudaError_t ending = cudaStreamEndCapture(stream, &graph);
    if (graph != nullptr) cudaGraphDestroy(graph);
    return ending;
  }
};

}  // namespace

static __global__ void add_one(unsigned* word) { atomicAdd(word, 1); }

TEST_CASE_METHOD(runtime, "another thread's query or allocation ruins a capture, unless that thread is relaxed") {
  cudaEventRecord(event, stream);
  void* memory = nullptr;
  const auto query = [&] { cudaEventQuery(event); };
  const auto wait = [&] { cudaEventSynchronize(event); };
  const auto allocate = [&] { cudaMalloc(&memory, 4); };
  for (const cudaStreamCaptureMode mode : {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed}) {
    const cudaError_t expected = mode == cudaStreamCaptureModeRelaxed ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
    CHECK(capture_beside(mode, query) == expected);
    CHECK(capture_beside(mode, wait) == expected);
    CHECK(capture_beside(mode, allocate) == expected);
  }
  cudaFree(memory);
}

TEST_CASE_METHOD(runtime, "each capture has its own id, and its work runs only when it is replayed") {
  unsigned long long ids[2] = {};
  for (unsigned long long& id : ids) {
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    add_one<<<1, 1, 0, stream>>>(word.get());
    cudaStreamGetCaptureInfo(stream, &status, &id);
    CHECK(status == cudaStreamCaptureStatusActive);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&replay, graph);
    for (int turn = 0; turn < 3; ++turn) cudaGraphLaunch(replay, stream);
    cudaStreamSynchronize(stream);
    cudaGraphExecDestroy(replay);
    cudaGraphDestroy(graph);
  }
  CHECK(ids[0] != ids[1]);
  CHECK(*word == 6);
}

TEST_CASE_METHOD(runtime, "memory and streams belong to the device that was current") {
  skip_on_a_gpu();
  void* memory = nullptr;
  REQUIRE(cudaSetDevice(1) == cudaSuccess);
  cudaMalloc(&memory, 4);
  add_one<<<1, 1, 0, stream>>>(word.get());
  CHECK(cudaGetLastError() == cudaErrorInvalidResourceHandle);
  int device = -1;
  cudaStreamGetDevice(stream, &device);
  CHECK(device == 0);
  cudaSetDevice(0);
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, memory);
  CHECK(attributes.device == 1);
  CHECK(cudaSetDevice(2) == cudaErrorInvalidDevice);
  cudaFree(memory);
}

TEST_CASE_METHOD(runtime, "a kernel must ask for more than 48 KiB of shared memory, and gets no more than there is") {
  int most = 0;
  cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  const auto launch = [&] {
    add_one<<<1, 1, static_cast<std::size_t>(most), stream>>>(word.get());
    return cudaGetLastError();
  };
  CHECK(cudaFuncSetAttribute(add_one, cudaFuncAttributeMaxDynamicSharedMemorySize, most + 1) == cudaErrorInvalidValue);
  cudaGetLastError();
  CHECK(launch() == cudaErrorInvalidValue);
  CHECK(cudaFuncSetAttribute(add_one, cudaFuncAttributeMaxDynamicSharedMemorySize, most) == cudaSuccess);
  CHECK(launch() == cudaSuccess);
  int blocks = 0;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, add_one, 32, static_cast<std::size_t>(most));
  CHECK(blocks == 1);
}

/// A warp runs 4 moves and 9 other instructions: the two sides of the branch in turn, and what follows them once.
static __global__ void branch_and_meet(const unsigned* word) {
  asm volatile(
      "{ .reg .b32 lane; .reg .pred is_low;"
      "  mov.u32 lane, %%laneid; setp.lt.u32 is_low, lane, 8; @is_low bra low;"
      "  add.u32 lane, lane, 1;"
      "met: ld.global.u32 lane, [%0]; bra end;"
      "low: mov.u32 lane, 0; mov.u32 lane, 1; add.u32 lane, lane, 2; bra met;"
      "end: add.u32 lane, lane, 3; }" ::"l"(word));
}

TEST_CASE_METHOD(runtime, "work is counted once for lanes that have met again") {
  skip_on_a_gpu();
  const emulator::work before = emulator::executed();
  branch_and_meet<<<3, 32, 0, stream>>>(word.get());
  CHECK(emulator::executed().launches == before.launches);
  cudaStreamSynchronize(stream);
  const emulator::work after = emulator::executed();
  CHECK(after.launches - before.launches == 1);
  CHECK(after.moves - before.moves == 3 * 4);
  CHECK(after.instructions - before.instructions == 3 * (4 + 9));
  CHECK(after.bytes_read - before.bytes_read == 3 * 32 * 4);
}

}  // namespace test
