// Instructions in which the lanes of a warp, or the warps of a block, meet.

#include <algorithm>
#include <bit>

#include "emulator/instructions/lanewise.hpp"

namespace emulator {
namespace {

/// Empty if it is out of range. `mode` is the initial of up, down, bfly or idx. `bounds` holds a limit in its low 5
/// bits, and in bits 8 to 12 a mask of the lane number's bits that choose its segment.
std::optional<std::size_t> source_lane(char mode, int lane, int step, int bounds) {
  const int segment = bounds >> 8 & 31;
  const int limit = (lane & segment) | (bounds & 31 & ~segment);
  int source = (lane & segment) | (step & ~segment);
  if (mode == 'u') source = lane - step;
  if (mode == 'd') source = lane + step;
  if (mode == 'b') source = lane ^ step;
  if (mode == 'u' ? source < limit : source > limit) return std::nullopt;
  return source;
}

action decode_shuffle(statement& from) {
  from.require("sync");
  from.require("b32");
  const std::string_view mode = from.take_any({"up", "down", "bfly", "idx"});
  if (mode.empty()) fail("unknown form of shfl");
  const std::vector<register_id> to = from.take_operand().parts;
  const register_id value = from.take_register();
  const register_id step = from.take_register();
  const register_id bounds = from.take_register();
  from.gather(from.take_register());
  return [=, initial = mode[0]](warp& on, lane_mask active) {
    per_lane<u32> results;
    per_lane<u32> is_in_range;
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      const auto source = source_lane(initial, static_cast<int>(lane), on.registers.get<s32>(step, lane) & 31,
                                      on.registers.get<s32>(bounds, lane));
      // What comes from a lane that takes no part is undefined, and here NaN.
      const std::size_t read = source.value_or(lane);
      results[lane] = (active & lane_bits[read]) != 0 ? on.registers.get<u32>(value, read) : ~0U;
      is_in_range[lane] = source ? 1 : 0;
    }
    on.registers.set(to[0], results, active);
    if (to.size() == 2) on.registers.set(to[1], is_in_range, active);
  };
}

/// Takes the member mask, and gives each lane `result(warp, lane, its members)`.
template <class Result>
action among_members(statement& from, register_id to, Result result) {
  from.require("sync");
  const register_id members = from.take_register();
  from.gather(members);
  return [=](warp& on, lane_mask active) {
    per_lane<u32> results{};
    for_each_lane(active, [&](std::size_t lane) {
      results[lane] = result(on, lane, on.registers.get<lane_mask>(members, lane) & active);
    });
    on.registers.set(to, results, active);
  };
}

action decode_vote(statement& from) {
  const std::string_view mode = from.take_any({"ballot", "all", "any", "uni"});
  from.require(mode == "ballot" ? "b32" : "pred");
  const register_id to = from.take_register();
  const operand predicate = from.take_operand();
  return among_members(from, to, [=](const warp& on, std::size_t /*lane*/, lane_mask members) {
    const lane_mask ayes = where(on, predicate) & members;
    if (mode == "ballot") return ayes;
    if (mode == "any") return ayes != 0 ? 1U : 0U;
    return ayes == members || (mode == "uni" && ayes == 0) ? 1U : 0U;
  });
}

action decode_match(statement& from) {
  from.require("any");
  from.require("b32");
  const register_id to = from.take_register();
  const register_id value = from.take_register();
  return among_members(from, to, [=](const warp& on, std::size_t lane, lane_mask members) {
    lane_mask alike = 0;
    for_each_lane(members, [&](std::size_t other) {
      if (on.registers.get<u32>(value, other) == on.registers.get<u32>(value, lane)) alike |= lane_bits[other];
    });
    return alike;
  });
}

using combiner = s64 (*)(s64, s64);

combiner take_combiner(statement& from) {
  if (from.take("add")) return [](s64 a, s64 b) { return a + b; };
  if (from.take("min")) return [](s64 a, s64 b) { return std::min(a, b); };
  if (from.take("max")) return [](s64 a, s64 b) { return std::max(a, b); };
  if (from.take("and")) return [](s64 a, s64 b) { return a & b; };
  if (from.take("or")) return [](s64 a, s64 b) { return a | b; };
  from.require("xor");
  return [](s64 a, s64 b) { return a ^ b; };
}

action decode_reduction(statement& from) {
  const combiner combine = take_combiner(from);
  const bool is_signed = from.take_any({"s32", "u32", "b32"}) == "s32";
  const register_id to = from.take_register();
  const register_id value = from.take_register();
  return among_members(from, to, [=](const warp& on, std::size_t lane, lane_mask members) {
    const auto read = [&](std::size_t at) {
      return is_signed ? s64{on.registers.get<s32>(value, at)} : s64{on.registers.get<u32>(value, at)};
    };
    s64 total = read(lane);
    for_each_lane(members & ~lane_bits[lane], [&](std::size_t other) { total = combine(total, read(other)); });
    return static_cast<u32>(total);
  });
}

/// What `bar.red` does with the votes, once all are in.
auto take_tally(statement& from) {
  const std::string_view mode = from.take_any({"popc", "and", "or"});
  from.require(mode == "popc" ? "u32" : "pred");
  return [=, to = from.take_register()](warp& on, int votes, int voters) {
    const bool holds = mode == "and" ? votes == voters : votes != 0;
    on.registers.fill(to, mode == "popc" ? votes : static_cast<int>(holds));
  };
}

action decode_block_barrier(statement& from) {
  from.take("cta");
  from.take("aligned");
  const std::string_view mode = from.take_any({"sync", "arrive", "red"});
  arrival how;
  how.waits = mode != "arrive";
  if (mode == "red") how.on_release = take_tally(from);
  const register_id barrier = from.take_register();
  const auto threads =
      from.operands_left() > (mode == "red" ? 1U : 0U) ? std::optional(from.take_register()) : std::nullopt;
  const auto vote = mode == "red" ? std::optional(from.take_operand()) : std::nullopt;
  from.gather();
  return [=](warp& on, lane_mask active) {
    arrival& made = on.arrived.emplace(how);
    made.barrier = on.registers.get<u32>(barrier, 0);
    if (threads) made.threads = on.registers.get<u32>(*threads, 0);
    if (vote) made.votes = std::popcount(where(on, *vote) & active);
  };
}

action decode_warp_barrier(statement& from) {
  from.require("sync");
  from.gather(from.take_register(), flow::warp_barrier);
  return [](warp& on, lane_mask /*active*/) { on.clock.advance(on.index); };
}

}  // namespace

action decode_collective(statement& from) {
  const std::string_view opcode = from.opcode();
  if (opcode == "shfl") return decode_shuffle(from);
  if (opcode == "vote") return decode_vote(from);
  if (opcode == "match") return decode_match(from);
  if (opcode == "redux") return decode_reduction(from);
  if (opcode == "bar" || opcode == "barrier")
    return from.take("warp") ? decode_warp_barrier(from) : decode_block_barrier(from);
  if (opcode != "activemask") return {};
  from.require("b32");
  return [to = from.take_register()](warp& on, lane_mask active) { on.registers.fill(to, active, active); };
}

}  // namespace emulator
