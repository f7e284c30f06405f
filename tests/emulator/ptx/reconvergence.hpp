#pragma once

#include <vector>

#include "emulator/machine/kernel.hpp"

namespace emulator {

/// Ranks each instruction after all that lead to it, and what follows a loop after the whole loop. A diverged warp
/// that always runs its lowest part then comes together at the first place where it can. The order of the text would
/// not do, because nvcc moves unlikely blocks to the end.
void rank_for_reconvergence(std::vector<instruction>& code);

}  // namespace emulator
