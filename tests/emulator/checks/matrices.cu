// The layouts of the matrix instructions. Lane 4g + t is thread t of group g, as in the PTX manual.

#include "emulator/checks/expectations.cuh"

namespace test {

static __global__ void try_matrix_moves(findings& all) {
  __shared__ alignas(16) std::uint16_t rows[32][8];
  const unsigned lane = threadIdx.x;
  const unsigned g = lane / 4;
  const unsigned t = lane % 4;
  for (unsigned column = 0; column < 8; ++column) rows[lane][column] = static_cast<std::uint16_t>(8 * lane + column);
  __syncwarp();

  const auto row = static_cast<std::uint32_t>(__cvta_generic_to_shared(rows[lane]));
  const unsigned straight = (8 * g + 2 * t) * 0x1'0001 + 0x1'0000;
  const unsigned turned = (16 * t + g) * 0x1'0001 + 0x8'0000;
  constexpr unsigned next_matrix = 64 * 0x1'0001;
  all.expect(PTX("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1]", row, 0, 0), straight);
  all.expect(PTX(".reg .b32 a; ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {a, %0}, [%1]", row, 0, 0),
             turned + next_matrix);
  all.expect(PTX(".reg .b32 a, b, c; ldmatrix.sync.aligned.m8n8.x4.shared.b16 {a, b, c, %0}, [%1]", row, 0, 0),
             straight + 3 * next_matrix);
  all.expect(PTX("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1", straight, 0, 0), turned);
}
TEST_CASE("matrices are loaded and transposed into the right lanes") { check_kernel(try_matrix_moves); }

namespace {

/// Operands from -5 to 5 for a, and from 0 to 200 for b, which are exact in every format.
__device__ inline int a_at(unsigned row, unsigned k) { return static_cast<int>((row * 7 + k * k) % 11) - 5; }
__device__ inline int b_at(unsigned k, unsigned column) {
  return static_cast<int>((k * 37 + column * k + column) % 201);
}

/// A lane's share of a product whose operands have `Each` elements in a word.
template <unsigned Each>
struct fragments {
  std::uint32_t a[4]{};
  std::uint32_t b[2]{};
  unsigned g = threadIdx.x / 4;
  unsigned t = threadIdx.x % 4;

  template <class Encode>
  __device__ explicit fragments(Encode encode) {
    for (unsigned i = 0; i < 4 * Each; ++i) {
      const unsigned word = i / Each;
      const unsigned k = Each * t + i % Each;
      const unsigned shift = i % Each * 32 / Each;
      a[word] |= encode(a_at(g + word % 2 * 8, k + word / 2 * 4 * Each)) << shift;
      if (word < 2) b[word] |= encode(b_at(k + word * 4 * Each, g)) << shift;
    }
  }

  /// Each of the sums must have started from its own index.
  template <class Sum>
  __device__ void check(findings& all, const Sum (&sums)[4], unsigned depth, unsigned line = __builtin_LINE()) const {
    for (unsigned i = 0; i < 4; ++i) {
      auto expected = static_cast<int>(i);
      for (unsigned k = 0; k < depth; ++k) expected += a_at(g + i / 2 * 8, k) * b_at(k, 2 * t + i % 2);
      all.expect(static_cast<unsigned>(static_cast<int>(sums[i])), static_cast<unsigned>(expected), line);
    }
  }
};

}  // namespace

static __global__ void try_products(findings& all) {
  const fragments<2> halves(
      [](int value) { return PTX("cvt.rn.f16.s32 h, %1; cvt.u32.u16 %0, h", static_cast<unsigned>(value), 0, 0); });
  float deep[4] = {0, 1, 2, 3};
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(deep[0]), "+f"(deep[1]), "+f"(deep[2]), "+f"(deep[3])
      : "r"(halves.a[0]), "r"(halves.a[1]), "r"(halves.a[2]), "r"(halves.a[3]), "r"(halves.b[0]), "r"(halves.b[1]));
  halves.check(all, deep, 16);

  const fragments<2> brains([](int value) { return __float_as_uint(static_cast<float>(value)) >> 16U; });
  float shallow[4] = {0, 1, 2, 3};
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(shallow[0]), "+f"(shallow[1]), "+f"(shallow[2]), "+f"(shallow[3])
      : "r"(brains.a[0]), "r"(brains.a[1]), "r"(brains.b[0]));
  brains.check(all, shallow, 8);

  const fragments<4> bytes([](int value) { return static_cast<unsigned>(value) & 0xFFU; });
  int whole[4] = {0, 1, 2, 3};
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(whole[0]), "+r"(whole[1]), "+r"(whole[2]), "+r"(whole[3])
      : "r"(bytes.a[0]), "r"(bytes.a[1]), "r"(bytes.a[2]), "r"(bytes.a[3]), "r"(bytes.b[0]), "r"(bytes.b[1]));
  bytes.check(all, whole, 32);
}
TEST_CASE("tensor cores multiply the matrices that the lanes hold") { check_kernel(try_products); }

}  // namespace test
