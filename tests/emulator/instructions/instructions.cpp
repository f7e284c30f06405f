#include "emulator/instructions/instructions.hpp"

#include "emulator/machine/fault.hpp"

namespace emulator {

action decode_instruction(statement& from) {
  for (const auto decode : {decode_access, decode_collective, decode_matrix, decode_move, decode_conversion,
                            decode_comparison, decode_float, decode_bits, decode_integer}) {
    if (action found = decode(from)) {
      from.require_all_taken();
      return found;
    }
  }
  fail("unknown opcode ", from.opcode());
}

}  // namespace emulator
