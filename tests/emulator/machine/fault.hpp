#pragma once

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

namespace emulator {

/// A kernel broke a rule, or holds PTX that the emulator does not know.
struct fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw fault(text.str());
}

/// Ends the program, since an error code might go unchecked.
[[noreturn]] inline void die(const fault& found) {
  std::fflush(stdout);
  std::fprintf(stderr, "emulator: %s\n", found.what());
  std::_Exit(1);
}

}  // namespace emulator
