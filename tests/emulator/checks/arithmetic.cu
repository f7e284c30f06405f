// The edges of the arithmetic instructions, as the PTX manual gives them.

#include "emulator/checks/expectations.cuh"

namespace test {

static __global__ void try_integers(findings& all) {
  all.expect(PTX("mul.hi.s32 %0, %1, %2", ~0U, 2, 0), ~0U);
  all.expect(PTX("mad.hi.u32 %0, %1, %2, %3", ~0U, 2, 5), 6);
  all.expect(PTX("div.s32 %0, %1, %2", -7U, 2, 0), -3U);
  all.expect(PTX("rem.s32 %0, %1, %2", -7U, 2, 0), -1U);
  all.expect(PTX("shl.b32 %0, %1, %2", 1, 32, 0), 0);
  all.expect(PTX("shr.s32 %0, %1, %2", 0x8000'0000, 40, 0), ~0U);
  all.expect(PTX("shr.u32 %0, %1, %2", 0x8000'0000, 40, 0), 0);
  all.expect(PTX("dp4a.s32.u32 %0, %1, %2, %3", 0xFF02, 0xFF03, 1), 1U + 6U - 255U);
  all.expect(PTX("setp.lo.u32 p, %1, %2; selp.b32 %0, 1, 0, p", 1, ~0U, 0), 1);
  all.expect(PTX("setp.lt.s32 p, %1, %2; selp.b32 %0, 1, 0, p", 1, ~0U, 0), 0);
}
TEST_CASE("integer instructions keep their signs and limits") { check_kernel(try_integers); }

static __global__ void try_bits(findings& all) {
  all.expect(PTX("prmt.b32 %0, %1, %2, %3", 0x3322'1180, 0x7766'5544, 0x98'8471), 0xFF44'7711);
  all.expect(PTX("lop3.b32 %0, %1, %2, %3, 0xEA", 0x1234, 0x0F0F, 0x6400), 0x6604);
  all.expect(PTX("shf.l.wrap.b32 %0, %1, %2, %3", 0xAB00'0000, 0x12, 40), 0x12AB);
  all.expect(PTX("shf.r.clamp.b32 %0, %1, %2, %3", 1, 2, 40), 2);
  all.expect(PTX("bfe.u32 %0, %1, %2, %3", 0xABCD, 4, 8), 0xBC);
  all.expect(PTX("bfe.s32 %0, %1, %2, %3", 0xABCD, 4, 8), 0xFFFF'FFBC);
  all.expect(PTX("bfe.s32 %0, %1, %2, %3", 0x9000'0000, 28, 8), 0xFFFF'FFF9);
  all.expect(PTX("bfe.s32 %0, %1, %2, %3", ~0U, 4, 0), 0);
  all.expect(PTX("bfi.b32 %0, %1, %2, %3, 8", 0x1FF, 0x1000'0001, 4), 0x1000'0FF1);
  all.expect(PTX("popc.b32 %0, %1", 0xF00F, 0, 0), 8);
  all.expect(PTX("clz.b32 %0, %1", 0, 0, 0), 32);
  all.expect(PTX("brev.b32 %0, %1", 6, 0, 0), 0x6000'0000);
  all.expect(PTX("bfind.u32 %0, %1", 0, 0, 0), ~0U);
  all.expect(PTX("bfind.s32 %0, %1", -9U, 0, 0), 3);
  all.expect(PTX("bfind.shiftamt.u32 %0, %1", 9, 0, 0), 28);
}
TEST_CASE("bit instructions pick the right bits") { check_kernel(try_bits); }

constexpr std::uint32_t one = 0x3F80'0000;
constexpr std::uint32_t two = 0x4000'0000;
constexpr std::uint32_t minus = 0x8000'0000;
constexpr std::uint32_t not_a_number = 0x7FFF'FFFF;

static __global__ void try_floats(findings& all) {
  all.expect(PTX("add.rp.f32 %0, %1, %2", one, 1, 0), one + 1);
  all.expect(PTX("add.rn.f32 %0, %1, %2", one, 1, 0), one);
  all.expect(PTX("fma.rz.f32 %0, %1, %2, %3", one, one, minus | 1), one - 1);
  all.expect(PTX("mul.f32 %0, %1, %2", 1, two, 0), 2);
  all.expect(PTX("mul.ftz.f32 %0, %1, %2", minus | 1, two, 0), minus);
  all.expect(PTX("add.sat.f32 %0, %1, %2", one, one, 0), one);
  all.expect(PTX("max.f32 %0, %1, %2", one, not_a_number, 0), one);
  all.expect(PTX("min.f32 %0, %1, %2", not_a_number, one, 0), one);
  all.expect(PTX("max.NaN.f32 %0, %1, %2", one, not_a_number, 0), not_a_number);
  all.expect(PTX("max.f32 %0, %1, %2", minus, 0, 0), 0);
  all.expect(PTX("copysign.f32 %0, %1, %2", minus, two, 0), minus | two);
  all.expect(PTX("ex2.approx.ftz.f32 %0, %1", 0xFF80'0000, 0, 0), 0);
  all.expect(PTX("lg2.approx.f32 %0, %1", 0, 0, 0), 0xFF80'0000);
  all.expect(PTX("rcp.approx.ftz.f32 %0, %1", minus, 0, 0), 0xFF80'0000);
  all.expect(PTX("tanh.approx.f32 %0, %1", 0x7F80'0000, 0, 0), one);
  all.expect(PTX("setp.ne.f32 p, %1, %2; selp.b32 %0, 1, 0, p", one, not_a_number, 0), 0);
  all.expect(PTX("set.lt.f32.f32 %0, %1, %2", one, two, 0), one);
  all.expect(PTX("setp.ltu.f32 p, %1, %2; selp.b32 %0, 1, 0, p", one, not_a_number, 0), 1);
}
TEST_CASE("float instructions round, flush and treat NaN as told") { check_kernel(try_floats); }

static __global__ void try_halves(findings& all) {
  all.expect(PTX("add.f16x2 %0, %1, %2", 0x7BFF'0001, 0x7BFF'03FF, 0), 0x7C00'0400);
  all.expect(PTX("sub.f16x2 %0, %1, %2", 0x6405'3C00, 0x6400'4000, 0), 0x4500'BC00);
  all.expect(PTX("mul.f16x2 %0, %1, %2", 0x0003'4000, 0x3800'C200, 0), 0x0002'C600);
  all.expect(PTX("max.f16x2 %0, %1, %2", 0x7FFF'3C00, 0xBC00'4000, 0), 0xBC00'4000);
  all.expect(PTX("min.bf16x2 %0, %1, %2", 0x3F80'C000, 0x4000'BF80, 0), 0x3F80'C000);
  all.expect(PTX("set.gt.f16x2.f16x2 %0, %1, %2", 0x4000'3C00, 0x3C00'4000, 0), 0x3C00'0000);
  // Each product lies halfway between two values, and an addend too small for a float's sum breaks the tie.
  all.expect(PTX("fma.rn.f16x2 %0, %1, %2, %3", 0x5C01'5C03, 0x3E00'3E00, 0x8001'0001), 0x5E01'5E05);
  all.expect(PTX("fma.rn.bf16x2 %0, %1, %2, %3", 0x3F81'3F83, 0x3FC0'3FC0, 0x8080'0080), 0x3FC1'3FC5);
}
TEST_CASE("pairs of halves are rounded once") { check_kernel(try_halves); }

static __global__ void try_conversions(findings& all) {
  all.expect(PTX("cvt.rn.f16x2.f32 %0, %1, %2", 0x477F'F000, 0x33C0'0000, 0), 0x7C00'0002);
  all.expect(PTX("cvt.rz.f16x2.f32 %0, %1, %2", 0x477F'F000, 0x33C0'0000, 0), 0x7BFF'0001);
  all.expect(PTX("cvt.rn.bf16x2.f32 %0, %1, %2", 0x3F80'8000, 0x3F81'8000, 0), 0x3F80'3F82);
  all.expect(PTX("mov.b32 {_, h}, %1; cvt.f32.f16 %0, h", 0x8001'0000, 0, 0), 0xB380'0000);
  all.expect(PTX("mov.b32 {h, _}, %1; cvt.f32.bf16 %0, h", 0x4000, 0, 0), two);
  all.expect(PTX("cvt.rn.f16.s32 h, %1; mov.b32 %0, {h, h}", -3U, 0, 0), 0xC200'C200);
  all.expect(PTX("cvt.rni.s32.f32 %0, %1", 0x4020'0000, 0, 0), 2);
  all.expect(PTX("cvt.rmi.s32.f32 %0, %1", 0xC020'0000, 0, 0), -3U);
  all.expect(PTX("cvt.rzi.u32.f32 %0, %1", minus | two, 0, 0), 0);
  all.expect(PTX("cvt.rzi.s32.f32 %0, %1", 0x7F80'0000, 0, 0), 0x7FFF'FFFF);
  all.expect(PTX("cvt.rzi.s32.f32 %0, %1", not_a_number, 0, 0), 0);
  all.expect(PTX("cvt.rni.sat.s8.f32 %0, %1", 0xC400'0000, 0, 0), -128U);
  all.expect(PTX("cvt.rz.f32.u32 %0, %1", ~0U, 0, 0), 0x4F7F'FFFF);
  all.expect(PTX("cvt.s32.s8 %0, %1", 0x180, 0, 0), -128U);
  all.expect(PTX("cvt.sat.u8.s32 %0, %1", 300, 0, 0), 255);
  all.expect(PTX("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3", 300, -2U, 0x1234), 0x1234'7FFE);
}
TEST_CASE("conversions round to even, and saturate") { check_kernel(try_conversions); }

}  // namespace test
