// Instructions through which threads exchange values.

#include "emulator/checks/expectations.cuh"

namespace test {

static __global__ void try_warps(findings& all) {
  const unsigned lane = threadIdx.x;
  all.expect(__shfl_up_sync(~0U, lane, 3, 8), lane % 8 < 3 ? lane : lane - 3);
  all.expect(__shfl_down_sync(~0U, lane, 3, 8), lane % 8 > 4 ? lane : lane + 3);
  all.expect(__shfl_xor_sync(~0U, lane, 5), lane ^ 5);
  all.expect(__shfl_sync(~0U, lane, 9, 8), lane / 8 * 8 + 1);
  all.expect(__ballot_sync(~0U, lane % 4 == 1 ? 1 : 0), 0x2222'2222);
  all.expect(__match_any_sync(~0U, lane / 8), 0xFFU << (lane / 8 * 8));
  all.expect(PTX("redux.sync.min.s32 %0, %1, -1", lane - 4, 0, 0), -4U);
  all.expect(PTX("redux.sync.max.u32 %0, %1, -1", lane - 4, 0, 0), -1U);
  all.expect(PTX("redux.sync.add.u32 %0, %1, %2", lane, lane < 16 ? 0xFFFF : 0xFFFF'0000, 0), lane < 16 ? 120 : 376);
}
TEST_CASE("lanes exchange values within their segments and masks") { check_kernel(try_warps); }

static __global__ void try_divergence(findings& all) {
  __shared__ unsigned passed[32];
  const unsigned lane = threadIdx.x;
  unsigned turns = 0;
  for (unsigned turn = 0; turn < lane % 5; ++turn) turns = PTX("add.u32 %0, %1, 1", turns, 0, 0);
  all.expect(__shfl_xor_sync(~0U, turns, 1), (lane ^ 1) % 5);
  if (lane % 2 == 0) {
    passed[lane] = 1;
    asm volatile("bar.warp.sync -1;" ::: "memory");
    all.expect(passed[lane + 1], 2);
  } else {
    passed[lane] = 2;
    __syncwarp();
    all.expect(passed[lane - 1], 1);
  }
}
TEST_CASE("lanes that diverge meet again") { check_kernel(try_divergence); }

static __global__ void try_barriers(findings& all) {
  __shared__ unsigned passed;
  const unsigned me = threadIdx.x;
  all.expect(static_cast<unsigned>(__syncthreads_count(me % 3 == 0 ? 1 : 0)), 32);
  all.expect(static_cast<unsigned>(__syncthreads_and(me != 70 ? 1 : 0)), 0);
  all.expect(__syncthreads_or(me == 70 ? 1 : 0) != 0 ? 1 : 0, 1);
  if (me / 32 == 0) {
    passed = 7;
    asm volatile("bar.arrive 3, 64;" ::: "memory");
  } else if (me / 32 == 2) {
    asm volatile("bar.sync 3, 64;" ::: "memory");
    all.expect(passed, 7);
  }
}
TEST_CASE("a barrier counts votes, and a named one holds only its own warps") { check_kernel(try_barriers, 96); }

static __device__ unsigned counters[3] = {5, 0, 9};

static __global__ void try_atomics(findings& all) {
  unsigned old = 0;
  asm volatile("red.relaxed.gpu.add.u32 [%0], 2;" ::"l"(counters) : "memory");
  asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], 9;" : "=r"(old) : "l"(counters + 1) : "memory");
  const unsigned replaced = atomicExch(counters + 2, 1);
  asm volatile("fence.acq_rel.gpu; prefetch.global.L2 [%0];" ::"l"(counters) : "memory");
  __syncwarp();
  all.expect(__ldcg(counters), 5 + 2 * 32);
  all.expect(__ldcv(counters + 1), 32 % 10);
  all.expect(__reduce_add_sync(~0U, old), 3 * 45 + 1);
  all.expect(__reduce_add_sync(~0U, replaced), 9 + 31);
}
TEST_CASE("atomics take effect one lane at a time") { check_kernel(try_atomics); }

__device__ const uint4 source{1, 2, 0x0403'0201, 4};

static __global__ void try_copies(findings& all) {
  __shared__ uint4 staged[2];
  const auto to = static_cast<std::uint32_t>(__cvta_generic_to_shared(staged));
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, 10; cp.async.ca.shared.global [%0+16], [%1+8], 8;"
      "cp.async.ca.shared.global [%0+24], [%1+4], 4; cp.async.ca.shared.global [%0+28], [%1], 4, 0;"
      "cp.async.wait_all;" ::"r"(to),
      "l"(__cvta_generic_to_global(&source))
      : "memory");
  const unsigned expected[] = {1, 2, 0x0201, 0, 0x0403'0201, 4, 2, 0};
  for (unsigned i = 0; i < 8; ++i) all.expect(reinterpret_cast<const unsigned*>(staged)[i], expected[i]);
}
TEST_CASE("an asynchronous copy fills what it does not read with zeros") { check_kernel(try_copies, 1); }

}  // namespace test
