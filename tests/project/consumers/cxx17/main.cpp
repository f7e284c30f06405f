#include "prefix_cache.hpp"

int main() {
  constexpr bool is_cxx17 = __cplusplus < 202002L;
  prefix_cache cache;
  return is_cxx17 && cache.serve({1, 2, 3, 4}) == 0 && cache.serve({1, 2, 3, 9}) == 3 ? 0 : 1;
}
