#include "emulator/machine/grid.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <span>

#include "emulator/machine/warp.hpp"

namespace emulator {
namespace {

std::vector<std::size_t> shuffled(std::size_t count) {
  static std::minstd_rand dice(1);
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), dice);
  return order;
}

/// Kept from launch to launch, since a register file can take megabytes.
std::span<warp> warps_for(const kernel& code, std::size_t count) {
  static auto& kept = *new std::map<const kernel*, std::vector<warp>>;
  std::vector<warp>& warps = kept[&code];
  while (warps.size() < count) warps.emplace_back(code, warps.size());
  return {warps.data(), count};
}

extent position(std::size_t number, const extent& within) {
  const auto low = static_cast<std::uint32_t>(number);
  return {low % within.x, low / within.x % within.y, low / within.x / within.y};
}

void set_special_registers(warp& one, const grid& launch, const extent& block) {
  std::array<per_lane<std::uint32_t>, special_registers.size()> rows;
  for (std::uint32_t lane = 0; lane < lanes; ++lane) {
    const extent thread = position(one.thread(lane), launch.threads);
    const lane_mask own = lane_bits[lane];
    const lane_mask below = own - 1;
    std::size_t row = 0;
    for (const extent& triple : {thread, launch.threads, block, launch.blocks}) {
      for (const std::uint32_t value : {triple.x, triple.y, triple.z}) rows[row++][lane] = value;
    }
    for (const std::uint32_t value : {lane, static_cast<std::uint32_t>(one.index), own, below, below | own,
                                      ~(below | own), ~below, launch.dynamic_bytes})
      rows[row++][lane] = value;
  }
  for (std::uint32_t row = 0; row < rows.size(); ++row) one.registers.set({row}, rows[row], all_lanes);
}

/// The barriers of one thread block.
class barriers {
 public:
  explicit barriers(std::size_t threads) : threads_(threads) {}

  /// Clears the warp's `arrived` when it may go on, which may be during a later call.
  void receive(warp& comer) {
    const arrival& how = comer.arrived.value();
    if (how.barrier >= all_.size() || how.threads.value_or(0) % lanes != 0)
      fail("a barrier's number must be below 16, and its threads a multiple of 32\n  at ", how.site->text);
    barrier& met = all_[how.barrier];
    if (met.warps == 0) met.first = how;
    if (how.threads != met.first.threads || (!how.threads && how.site != met.first.site))
      fail("divergent barrier: warps wait at different ones\n  at ", how.site->text);

    comer.clock.advance(comer.index);
    met.clock.join(comer.clock);
    met.votes += how.votes;
    met.voters += static_cast<int>(std::min(lanes, threads_ - comer.thread(0)));
    const bool is_last = ++met.warps * lanes >= how.threads.value_or(threads_);
    if (how.waits) {
      met.waiting.push_back(&comer);
    } else {
      comer.arrived.reset();
    }
    if (is_last) release(met);
  }

 private:
  struct barrier {
    arrival first;
    std::size_t warps = 0;
    int votes = 0;
    int voters = 0;
    vector_clock clock;
    std::vector<warp*> waiting;
  };

  static void release(barrier& met) {
    for (warp* one : met.waiting) {
      one->clock.join(met.clock);
      if (const auto& finish = one->arrived.value().on_release) finish(*one, met.votes, met.voters);
      one->arrived.reset();
    }
    met = {};
  }

  std::size_t threads_;
  std::array<barrier, 16> all_;
};

void run_to_end(std::span<warp> warps, std::size_t threads) {
  barriers meeting(threads);
  for (bool has_run = true; has_run;) {
    has_run = false;
    for (const std::size_t index : shuffled(warps.size())) {
      warp& one = warps[index];
      if (one.arrived || one.has_exited()) continue;
      one.run();
      if (one.arrived) meeting.receive(one);
      has_run = true;
    }
  }
  for (const warp& one : warps) {
    if (one.arrived)
      fail("divergent barrier: warp ", one.index, " waits for others that never come\n  at ", one.arrived->site->text);
  }
}

}  // namespace

void run(const grid& launch, work& total) {
  const std::size_t threads = launch.threads.size();
  const std::span<warp> warps = warps_for(*launch.code, (threads + lanes - 1) / lanes);
  block_memory memory(*launch.code, launch.parameters, threads, launch.dynamic_bytes, launch.device);
  ++total.launches;

  for (const std::size_t number : shuffled(launch.blocks.size())) {
    const extent block = position(number, launch.blocks);
    const vector_clock now = vector_clock::at_start();
    memory.clear();
    for (warp& one : warps) {
      one.start(all_lanes >> (lanes - std::min(lanes, threads - one.thread(0))), memory, now);
      set_special_registers(one, launch, block);
    }
    try {
      run_to_end(warps, threads);
    } catch (const fault& found) {
      fail(found.what(), "\n  in block (", block.x, ", ", block.y, ", ", block.z, ") of ", launch.code->name);
    }
    for (const warp& one : warps) {
      total.instructions += one.done.instructions;
      total.moves += one.done.moves;
      total.bytes_read += one.done.bytes_read;
    }
  }
}

}  // namespace emulator
