#include "cpu/cpu_device.hpp"

#include "support/checks.hpp"

namespace test {

/// Every instruction set that this CPU has, each with another type of input.
std::vector<variant> variants() {
  using kvcache::instruction_set;
  std::vector<variant> all;
  for (const auto& [set, inputs] :
       {std::pair(instruction_set::portable, number::f32), std::pair(instruction_set::avx2, number::f16),
        std::pair(instruction_set::avx512, number::bf16), std::pair(instruction_set::neon, number::f16)}) {
    if (!is_supported(set)) continue;
    all.push_back({.name = std::string(name_of(set)),
                   .code = static_cast<int>(set),
                   .inputs = inputs,
                   .uses_integer_dots = set != instruction_set::portable,
                   .uses_bf16_dots = kvcache::detail::cpu::has_bf16_extension(set)});
  }
  return all;
}

TEST_CASE("the kernel cases run with each vector instruction set of this architecture") {
  using enum kvcache::instruction_set;
  if (!is_supported(neon) && !kvcache::detail::cpu::has_bf16_extension(kvcache::best_instruction_set()))
    SKIP("missing hardware: AVX-512 with VNNI and BF16. They ran up to " << variants().back().name);
  CHECK(variants().size() == (is_supported(neon) ? 2 : 3));
}

std::unique_ptr<device_cache> make_cache(const cache_spec& spec, const variant& way) {
  return make_cache_on<cpu_device>(spec, way);
}

foreign_result write_and_attend(const foreign_spec& spec, const variant& way, const planes& values,
                                const std::vector<float>& queries) {
  return write_and_attend_on<cpu_device>(spec, way, values, queries);
}

attend_result write_and_attend(const cells_spec& spec, const variant& way, const planes& values,
                               const attend_request& request) {
  return write_and_attend_on<cpu_device>(spec, way, values, request);
}

}  // namespace test
