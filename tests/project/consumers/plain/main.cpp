#include "second.hpp"

int main() {
  using enum kvcache::instruction_set;
  for (const auto instructions : {portable, avx2, avx512, neon}) {
    if (is_supported(instructions) && !attends_rightly(instructions)) return 1;
  }
}
