#include "emulator/machine/warp.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace emulator {

warp::warp(const kernel& code, std::size_t place_in_block)
    : index(place_in_block), registers(code.rows), code_(code.code) {
  for (const auto& [id, value] : code.constants) registers.fill(id, value);
}

void warp::start(lane_mask threads, block_memory& visible, const vector_clock& now) {
  threads_ = threads;
  strands_ = {{0, threads}};
  memory = &visible;
  clock = now;
  copies.forget();
  done = {};
}

void warp::run() {
  while (!strands_.empty() && !arrived) {
    const auto first = std::min_element(strands_.begin(), strands_.end(), [&](const strand& a, const strand& b) {
      return std::pair(a.is_waiting, code_[a.next].rank) < std::pair(b.is_waiting, code_[b.next].rank);
    });
    if (first->is_waiting) {
      pass_warp_barriers();
    } else {
      const strand chosen = *first;
      strands_.erase(first);
      follow(chosen);
    }
  }
}

/// Runs a strand until it splits, waits or ends, or has caught up with another.
void warp::follow(strand current) {
  const std::uint32_t rival = lowest_ready_rank();
  try {
    for (const instruction* now = &code_[current.next]; now->rank < rival; now = &code_[current.next]) {
      lane_mask active = current.threads;
      if (now->guard) active &= registers.where(*now->guard) ^ (now->is_guard_negated ? all_lanes : 0);
      ++done.instructions;
      done.moves += now->is_move ? 1 : 0;

      if (active == 0) {
        ++current.next;
      } else if (now->kind == flow::onward) {
        now->run(*this, active);
        ++current.next;
      } else if (!steer(*now, current, active)) {
        return;
      }
    }
  } catch (const fault& found) {
    fail(found.what(), "\n  at ", code_[current.next].text, "\n  in warp ", index);
  }
  add(current);
}

/// Runs an instruction that may send lanes elsewhere or hold them. False if it has handed the strand back.
bool warp::steer(const instruction& now, strand& current, lane_mask active) {
  const lane_mask others = current.threads & ~active;
  if (now.kind == flow::branch) {
    if (others == 0) {
      current.next = now.target;
      return true;
    }
    add({now.target, active});
  } else if (now.kind != flow::exit) {
    if ((members_of(now, active) & ~active) == 0) {
      now.run(*this, active);
      ++current.next;
      if (!arrived) return true;
      arrived->site = &now;
      add(current);
      return false;
    }
    --done.instructions;  // it counts when it runs
    add({current.next, active, true});
  }
  if (others != 0) add({current.next + 1, others});
  return false;
}

/// Strands that meet become one, which tries its instruction anew.
void warp::add(strand more) {
  const auto met = std::find_if(strands_.begin(), strands_.end(), [&](strand one) { return one.next == more.next; });
  if (met == strands_.end()) {
    strands_.push_back(more);
  } else {
    *met = {more.next, met->threads | more.threads};
  }
}

std::uint32_t warp::lowest_ready_rank() const {
  std::uint32_t lowest = std::numeric_limits<std::uint32_t>::max();
  for (const strand& one : strands_) {
    if (!one.is_waiting) lowest = std::min(lowest, code_[one.next].rank);
  }
  return lowest;
}

lane_mask warp::members_of(const instruction& collective, lane_mask active) const {
  lane_mask members = 0;
  lane_mask left_out = 0;
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    const lane_mask own = active & lane_bits[lane];
    const auto named = registers.get<lane_mask>(collective.members, lane);
    members |= own != 0 ? named : 0;
    left_out |= own & ~named;
  }
  if (left_out != 0) fail("divergent warp: lanes 0x", std::hex, left_out, " are not in their own member mask");
  return members & threads_;
}

/// Every strand waits. That is sound only if some are at warp barriers, and have all their members among them.
void warp::pass_warp_barriers() {
  lane_mask present = 0;
  for (const strand& one : strands_) present |= code_[one.next].kind == flow::warp_barrier ? one.threads : 0;

  const std::vector<strand> waiting = std::exchange(strands_, {});
  bool has_passed = false;
  for (const strand& one : waiting) {
    const bool passes = (one.threads & present) != 0 && (members_of(code_[one.next], one.threads) & ~present) == 0;
    add(passes ? strand{one.next + 1, one.threads} : one);
    done.instructions += passes ? 1 : 0;
    has_passed |= passes;
  }
  if (!has_passed) {
    fail("divergent warp: lanes 0x", std::hex, waiting[0].threads, std::dec, " wait for others that never come\n  at ",
         code_[waiting[0].next].text, "\n  in warp ", index);
  }
  clock.advance(index);
}

}  // namespace emulator
