// Tensor-core instructions. A warp's register holds a matrix of 8 rows of 4 words: lane 4g + t has word t of row g.

#include <cstring>

#include "emulator/instructions/addresses.hpp"
#include "emulator/instructions/numbers.hpp"

namespace emulator {
namespace {

/// Of an 8 × 8 matrix of 16-bit elements.
per_lane<u32> transposed(const per_lane<u32>& words) {
  const auto elements = std::bit_cast<std::array<u16, 64>>(words);
  std::array<u16, 64> turned;
  for (std::size_t row = 0; row < 8; ++row) {
    for (std::size_t column = 0; column < 8; ++column) turned[8 * row + column] = elements[8 * column + row];
  }
  return std::bit_cast<per_lane<u32>>(turned);
}

void take_whole_warp(statement& from) {
  from.require("sync");
  from.require("aligned");
  from.gather();
}

void require_full(lane_mask active) {
  if (active != all_lanes) fail("divergent warp: a matrix instruction needs 32 threads");
}

/// Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
action decode_load(statement& from) {
  take_whole_warp(from);
  from.require("m8n8");
  from.require("b16");
  const bool transposes = from.take("trans");
  const std::string_view count = from.take_any({"x1", "x2", "x4"});
  const std::vector<register_id> to = from.take_registers(count.empty() ? 0 : static_cast<std::size_t>(count[1] - '0'));
  const address rows(take_space(from), from.take_operand());
  return [=](warp& on, lane_mask active) {
    require_full(active);
    constexpr std::size_t row_bytes = 16;
    per_lane<u32> words[4];
    for (std::size_t lane = 0; lane < 8 * to.size(); ++lane) {
      const place row = rows.find(on, lane, row_bytes);
      if (row.home != space::shared) fail("out of bounds of shared memory: a row is in another state space");
      row.races->read(row.data, row_bytes, on.lane(accessor::whole_warp));
      std::memcpy(&words[lane / 8][lane % 8 * 4], row.data, row_bytes);
    }
    for (std::size_t i = 0; i < to.size(); ++i)
      on.registers.set(to[i], transposes ? transposed(words[i]) : words[i], active);
  };
}

action decode_transpose(statement& from) {
  take_whole_warp(from);
  for (const std::string_view modifier : {"m8n8", "trans", "b16"}) from.require(modifier);
  const register_id to = from.take_register();
  return [=, source = from.take_register()](warp& on, lane_mask active) {
    require_full(active);
    on.registers.set(to, transposed(on.registers.get<u32>(source)), active);
  };
}

/// A register's matrix as floats: 8 rows of 8 halves, or of 16 bytes.
template <std::size_t Depth>
using fragment = std::array<float, 8 * Depth>;

template <std::size_t Depth>
fragment<Depth> unpack(const per_lane<u32>& words, family kind) {
  using element = std::conditional_t<Depth == 8, u16, u8>;
  const auto elements = std::bit_cast<std::array<element, 8 * Depth>>(words);
  fragment<Depth> values;
  const auto convert = [&](auto widen) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = widen(elements[i]);
  };
  if (kind == family::f16) convert([](u32 bits) { return f16::widen(bits); });
  if (kind == family::bf16) convert([](u32 bits) { return bf16::widen(bits); });
  if (kind == family::unsigned_integer) convert([](u32 bits) { return static_cast<float>(bits); });
  if (kind == family::signed_integer) convert([](u32 bits) { return static_cast<float>(static_cast<s8>(bits)); });
  return values;
}

using eight_floats [[gnu::vector_size(32)]] = float;

/// d (16 × 8) = a (16 × k) · b (k × 8) + c. Each register of b holds the next `Depth` of k, with a row for each
/// column, and two of a go with it: for rows 0 to 7, and 8 to 15. Registers 2h and 2h + 1 of c and d hold the even and
/// the odd columns of rows 8h to 8h + 7. Products of bytes, and their sums, are exact in floats.
template <class Sum, std::size_t Depth>
struct product {
  std::vector<register_id> d, a, b, c;
  family a_kind, b_kind;

  void operator()(warp& on, lane_mask active) const {
    require_full(active);
    eight_floats rows[16] = {};
    for (std::size_t part = 0; part < b.size(); ++part) accumulate(on.registers, part, rows);

    std::array<float, 128> flat;
    std::memcpy(flat.data(), rows, sizeof rows);
    per_lane<Sum> sums[4];
    for (std::size_t i = 0; i < 4; ++i) {
      for (std::size_t lane = 0; lane < lanes; ++lane)
        sums[i][lane] = on.registers.get<Sum>(c[i], lane) + static_cast<Sum>(flat[i / 2 * 64 + 2 * lane + i % 2]);
    }
    for (std::size_t i = 0; i < 4; ++i) on.registers.set(d[i], sums[i], all_lanes);
  }

  void accumulate(const register_file& registers, std::size_t part, eight_floats (&rows)[16]) const {
    const fragment<Depth> columns = unpack<Depth>(registers.get<u32>(b[part]), b_kind);
    eight_floats right[Depth];
    for (std::size_t k = 0; k < Depth; ++k) {
      for (std::size_t column = 0; column < 8; ++column) right[k][column] = columns[column * Depth + k];
    }
    for (std::size_t half = 0; half < 2; ++half) {
      const fragment<Depth> left = unpack<Depth>(registers.get<u32>(a[2 * part + half]), a_kind);
      for (std::size_t row = 0; row < 8; ++row) {
        for (std::size_t k = 0; k < Depth; ++k) rows[8 * half + row] += left[row * Depth + k] * right[k];
      }
    }
  }
};

template <class Sum, std::size_t Depth>
action decode_product_of(statement& from, std::size_t k, data_type left, data_type right) {
  if (k != Depth && k != 2 * Depth) fail("unknown shape of mma");
  return product<Sum, Depth>{from.take_registers(4),
                             from.take_registers(2 * k / Depth),
                             from.take_registers(k / Depth),
                             from.take_registers(4),
                             left.kind,
                             right.kind};
}

action decode_product(statement& from) {
  take_whole_warp(from);
  from.require("row");
  from.require("col");
  std::size_t k = from.take("m16n8k8") ? 8 : 0;
  if (from.take("m16n8k16")) k = 16;
  if (from.take("m16n8k32")) k = 32;

  const bool is_integer = from.take("s32");
  if (!is_integer) from.require("f32");
  const data_type left = from.take_type();
  const data_type right = from.take_type();
  from.require(is_integer ? "s32" : "f32");
  if (is_integer && left.bits == 8 && right.bits == 8) return decode_product_of<s32, 16>(from, k, left, right);
  if (!is_integer && left.is_half() && right.is_half()) return decode_product_of<float, 8>(from, k, left, right);
  fail("unknown types for mma");
}

}  // namespace

action decode_matrix(statement& from) {
  if (from.opcode() == "ldmatrix") return decode_load(from);
  if (from.opcode() == "movmatrix") return decode_transpose(from);
  return from.opcode() == "mma" ? decode_product(from) : action();
}

}  // namespace emulator
