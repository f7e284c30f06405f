#pragma once

#include <string_view>

#include "emulator/machine/kernel.hpp"
#include "emulator/ptx/module.hpp"

namespace emulator {

/// Faults at anything unknown in the kernel or in a function that it calls, whether or not it would run.
[[nodiscard]] kernel decode_kernel(ptx_module& source, std::string_view name);

}  // namespace emulator
