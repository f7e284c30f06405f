// Runs the cases of tests/kernels on the CUDA back end.

#include "cuda/cuda_device.cuh"

namespace test {

/// Float inputs take the general kernel, and the others tensor cores wherever those apply.
std::vector<variant> variants() {
  return {{.name = "float inputs", .inputs = number::f32},
          {.name = "f16 inputs", .inputs = number::f16, .uses_tensor_cores = true},
          {.name = "bf16 inputs", .inputs = number::bf16, .uses_tensor_cores = true}};
}

std::unique_ptr<device_cache> make_cache(const cache_spec& spec, const variant& way) {
  using namespace kvcache;
  if (spec.storage == unscaled_storage) return adapt<cuda_device, kv<unscaled<fp8_e4m3>>>(spec, way);
  if (spec.storage == f16_latent_storage) return adapt<cuda_device, latent<f16>>(spec, way);
  if (spec.storage == fp8_latent_storage) return adapt<cuda_device, latent<fp8_e4m3, bf16>>(spec, way);
  // Each table compiles a format's kernels again, so the paged one goes with a format that has few.
  return make_cache_on<cuda_device, flat_table, paged_table>(spec, way);
}

foreign_result write_and_attend(const foreign_spec& spec, const variant& way, const planes& values,
                                const std::vector<float>& queries) {
  return write_and_attend_on<cuda_device>(spec, way, values, queries);
}

attend_result write_and_attend(const cells_spec& spec, const variant& way, const planes& values,
                               const attend_request& request) {
  return write_and_attend_on<cuda_device>(spec, way, values, request);
}

}  // namespace test
