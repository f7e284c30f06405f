#pragma once

#include "emulator/ptx/statement.hpp"

namespace emulator {

// Each of these returns an empty action, having taken nothing, for a statement that is not of its kind.

action decode_access(statement& from);
action decode_collective(statement& from);
action decode_matrix(statement& from);
action decode_move(statement& from);
action decode_conversion(statement& from);
action decode_comparison(statement& from);
action decode_float(statement& from);
action decode_bits(statement& from);
action decode_integer(statement& from);

/// Any instruction but a branch, a call or a return.
action decode_instruction(statement& from);

}  // namespace emulator
