// Loads, stores, atomics and asynchronous copies. One warp runs at a time and there is no cache, so orderings, fences
// and hints are accepted and change nothing.

#include <algorithm>
#include <cstring>

#include "emulator/instructions/addresses.hpp"

namespace emulator {
namespace {

constexpr std::size_t max_elements = 4;

/// True if the access is ordered, and so may race.
bool take_ordering(statement& from) {
  from.take_any({"cta", "gpu", "sys"});
  from.take("weak");
  return !from.take_any({"volatile", "relaxed", "acquire", "release", "acq_rel", "sc"}).empty();
}

/// Comes after the other operands, since a cache policy is the last.
void take_hints(statement& from) {
  from.take("nc");
  from.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  from.take_any({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  from.take_any({"L2::64B", "L2::128B", "L2::256B"});
  if (from.take("L2::cache_hint")) from.take_register();
}

std::size_t take_elements(statement& from) {
  if (from.take("v4")) return 4;
  return from.take("v2") ? 2 : 1;
}

template <class T>
action decode_load(statement& from) {
  const std::vector<register_id> to = from.take_registers(take_elements(from));
  const address source(take_space(from), from.take_operand());
  const bool is_ordered = take_ordering(from);
  take_hints(from);
  return [=](warp& on, lane_mask active) {
    const std::size_t count = to.size();
    const std::size_t bytes = count * sizeof(T);
    per_lane<T> values[max_elements];
    for_each_lane(active, [&](std::size_t lane) {
      const place found = source.find(on, lane, bytes);
      if (found.races != nullptr && !is_ordered) found.races->read(found.data, bytes, on.lane(lane));
      if (found.home == space::global) on.done.bytes_read += static_cast<s64>(bytes);
      for (std::size_t i = 0; i < count; ++i) std::memcpy(&values[i][lane], found.data + i * sizeof(T), sizeof(T));
    });
    for (std::size_t i = 0; i < count; ++i) on.registers.set(to[i], values[i], active);
  };
}

template <class T>
action decode_store(statement& from) {
  const address target(take_space(from), from.take_operand());
  const std::vector<register_id> sources = from.take_registers(take_elements(from));
  const bool is_ordered = take_ordering(from);
  take_hints(from);
  return [=](warp& on, lane_mask active) {
    const std::size_t bytes = sources.size() * sizeof(T);
    for_each_lane(active, [&](std::size_t lane) {
      const place found = target.find_writable(on, lane, bytes);
      bool is_change = false;
      for (std::size_t i = 0; i < sources.size(); ++i) {
        const T value = on.registers.get<T>(sources[i], lane);
        is_change |= std::memcmp(found.data + i * sizeof(T), &value, sizeof(T)) != 0;
        std::memcpy(found.data + i * sizeof(T), &value, sizeof(T));
      }
      if (found.races != nullptr && !is_ordered) found.races->write(found.data, bytes, on.lane(lane), is_change);
    });
  };
}

/// Gives the new value from the old one and the operands.
template <class T>
using update = T (*)(T old, T first, T second);

template <class T>
update<T> take_update(statement& from) {
  if (from.take("add")) return [](T old, T a, T) { return old + a; };
  if constexpr (std::is_integral_v<T>) {
    if (from.take("inc")) return [](T old, T a, T) { return old >= a ? T{0} : old + 1; };
    if (from.take("dec")) return [](T old, T a, T) { return old == 0 || old > a ? a : old - 1; };
    if (from.take("min")) return [](T old, T a, T) { return std::min(old, a); };
    if (from.take("max")) return [](T old, T a, T) { return std::max(old, a); };
    if (from.take("and")) return [](T old, T a, T) { return old & a; };
    if (from.take("or")) return [](T old, T a, T) { return old | a; };
    if (from.take("xor")) return [](T old, T a, T) { return old ^ a; };
    if (from.take("exch")) return [](T, T a, T) { return a; };
    if (from.take("cas")) return [](T old, T a, T b) { return old == a ? b : old; };
  }
  fail("unknown operation of ", from.opcode());
}

/// `atom`, or `red`, which returns nothing.
template <class T>
action decode_atomic(statement& from) {
  const std::vector<register_id> to = from.opcode() == "atom" ? from.take_registers(1) : std::vector<register_id>();
  const address target(take_space(from), from.take_operand());
  const register_id first = from.take_register();
  const update<T> change = take_update<T>(from);
  take_ordering(from);
  if (from.take("L2::cache_hint")) from.take_register();  // which `cas` cannot have
  const register_id second = from.operands_left() != 0 ? from.take_register() : first;
  return [=](warp& on, lane_mask active) {
    per_lane<T> old{};
    for_each_lane(active, [&](std::size_t lane) {
      std::byte* data = target.find_writable(on, lane, sizeof(T)).data;
      std::memcpy(&old[lane], data, sizeof(T));
      const T value = change(old[lane], on.registers.get<T>(first, lane), on.registers.get<T>(second, lane));
      std::memcpy(data, &value, sizeof(T));
    });
    for (const register_id result : to) on.registers.set(result, old, active);
  };
}

action decode_async_copy(statement& from) {
  from.require("global");
  const address target(take_space(from), from.take_operand());
  const address source(space::global, from.take_operand());
  const register_id size = from.take_register();
  const bool has_policy = from.take("L2::cache_hint");
  const register_id limit = from.operands_left() > (has_policy ? 1U : 0U) ? from.take_register() : size;
  if (has_policy) from.take_register();
  take_hints(from);
  return [=](warp& on, lane_mask active) {
    for_each_lane(active, [&](std::size_t lane) {
      const std::size_t bytes = on.registers.get<u32>(size, lane);
      std::size_t read = on.registers.get<u32>(limit, lane);
      if (limit.is_predicate) read = read != 0 ? 0 : bytes;  // it says to ignore the source
      const u64 first = source.of(on, lane);
      if (read > bytes) fail("an asynchronous copy of ", bytes, " bytes has a source size of ", read);
      if ((first & (bytes - 1)) != 0) fail("misaligned source of an asynchronous copy of ", bytes, " bytes");
      const place origin = read == 0 ? place{} : on.memory->find_range(space::global, first, read, on.thread(lane));
      if (read != 0) origin.races->read(origin.data, read, on.lane(lane));
      on.copies.start(target.find(on, lane, bytes), origin.data, bytes, read, on.lane(lane));
      on.done.bytes_read += static_cast<s64>(read);
    });
  };
}

action decode_async(statement& from) {
  from.require("async");
  if (from.take("commit_group")) return [](warp& on, lane_mask active) { on.copies.commit(active); };
  if (from.take("wait_all")) {
    return [](warp& on, lane_mask active) {
      on.copies.commit(active);
      on.copies.await(active, 0, on.clock, on.index);
    };
  }
  if (!from.take("wait_group")) return decode_async_copy(from);
  return [left = from.take_register()](warp& on, lane_mask active) {
    on.copies.await(active, on.registers.get<u32>(left, 0), on.clock, on.index);
  };
}

action decode_space_test(statement& from) {
  const space named = take_space(from);
  const register_id to = from.take_register();
  return [=, pointer = from.take_register()](warp& on, lane_mask active) {
    per_lane<u32> results;
    for (std::size_t lane = 0; lane < lanes; ++lane)
      results[lane] = on.memory->space_of(on.registers.get<u64>(pointer, lane)) == named ? 1 : 0;
    on.registers.set(to, results, active);
  };
}

/// Instructions that only tune or order a GPU's memory.
action decode_advice(statement& from) {
  const std::string_view opcode = from.opcode();
  if (opcode == "fence" || opcode == "membar") {
    take_ordering(from);
    from.take("gl");
  } else if (opcode == "prefetch") {
    take_space(from);
    from.take_any({"L1", "L2", "L2::evict_last", "L2::evict_normal"});
    from.take_operand();
  } else if (opcode == "createpolicy") {
    from.require("fractional");
    from.require("b64");
    while (!from.take_any({"L2::evict_first", "L2::evict_last", "L2::evict_normal", "L2::evict_unchanged"}).empty()) {
    }
    while (from.operands_left() != 0) from.take_operand();
  } else if (opcode == "nanosleep") {
    from.require("u32");
    from.take_register();
  } else {
    return {};
  }
  return do_nothing;
}

}  // namespace

action decode_access(statement& from) {
  const std::string_view opcode = from.opcode();
  if (opcode == "ld") return with_integer<8>(from.take_type(), [&]<class T>(T) { return decode_load<T>(from); });
  if (opcode == "st") {
    return with_integer<8>(from.take_type(), [&]<class T>(T) { return decode_store<std::make_unsigned_t<T>>(from); });
  }
  if (opcode == "atom" || opcode == "red") {
    if (from.take("f32")) return decode_atomic<float>(from);
    const data_type type = from.take_type();
    if (!type.is_integer()) fail("unknown type for ", opcode);
    return with_integer<32>(type, [&]<class T>(T) { return decode_atomic<T>(from); });
  }
  if (opcode == "cp") return decode_async(from);
  if (opcode == "isspacep") return decode_space_test(from);
  if (opcode == "trap") return [](warp& /*on*/, lane_mask /*active*/) { fail("a trap"); };
  return decode_advice(from);
}

}  // namespace emulator
