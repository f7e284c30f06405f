// ggml's side of compare.py, as C functions. Its cache is head-major and unpaged, on huge pages.

#include <ggml-cpu.h>
#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <kvcache/cpu/detail/page_buffer.hpp>
#include <memory>
#include <string_view>
#include <vector>

#include "machine_limits.hpp"
#include "peers/shape.hpp"

namespace {

ggml_type type_named(std::string_view name) {
  for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    if (name == ggml_type_name(type)) return type;
  }
  return GGML_TYPE_F32;
}

class contender {
 public:
  /// `is_grouped` passes each KV head's queries as one matrix. Without `is_flash` the attention is two matrix
  /// products, whose values are transposed and so cannot be quantized.
  contender(ggml_type type, bool is_flash, bool is_grouped, const bench::shape& size, int threads) : size_(size) {
    const ggml_type value_type = !is_flash && ggml_is_quantized(type) ? GGML_TYPE_F16 : type;
    ggml_context* const context = context_.get();
    const std::int64_t heads = is_grouped ? size.kv_heads : size.query_heads;
    const std::int64_t rows = std::int64_t{size.new_tokens} * size.query_heads / heads;
    queries_ = ggml_new_tensor_3d(context, GGML_TYPE_F32, size.head_size, rows, heads);
    keys_ = ggml_new_tensor_3d(context, type, size.head_size, size.context, size.kv_heads);
    values_ = is_flash ? ggml_new_tensor_3d(context, value_type, size.head_size, size.context, size.kv_heads)
                       : ggml_new_tensor_3d(context, value_type, size.context, size.head_size, size.kv_heads);
    ggml_tensor* const mask = size.new_tokens == 1 ? nullptr : causal_mask(rows);
    const float scale = 1 / std::sqrt(static_cast<float>(size.head_size));
    output_ =
        is_flash
            ? ggml_flash_attn_ext(context, queries_, keys_, values_, mask, scale, 0, 0)
            : ggml_mul_mat(context, values_,
                           ggml_soft_max_ext_inplace(context, ggml_mul_mat(context, keys_, queries_), mask, scale, 0));
    graph_ = ggml_new_graph(context);
    ggml_build_forward_expand(graph_, output_);

    ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    pool_.reset(ggml_threadpool_new(&pool));
    plan_ = ggml_graph_plan(graph_, threads, pool_.get());
    work_.resize(plan_.work_size);
    plan_.work_data = work_.data();
  }

  /// The tensors have the shapes of ggml's own.
  void fill(const float* keys, const float* values, const float* queries, std::size_t rotation_bytes) {
    std::memcpy(queries_->data, queries, ggml_nbytes(queries_));
    layer_bytes_ = ggml_nbytes(keys_) + ggml_nbytes(values_);
    layers_ = rotation_bytes / layer_bytes_ + 1;
    memory_ = kvcache::detail::page_buffer(layers_ * layer_bytes_);
    ggml_quantize_chunk(keys_->type, keys, memory_.data(), 0, ggml_nrows(keys_), keys_->ne[0], nullptr);
    ggml_quantize_chunk(values_->type, values, memory_.data() + ggml_nbytes(keys_), 0, ggml_nrows(values_),
                        values_->ne[0], nullptr);
    for (std::size_t layer = 1; layer < layers_; ++layer)
      std::memcpy(memory_.data() + layer * layer_bytes_, memory_.data(), layer_bytes_);
  }

  double seconds() {
    const std::size_t count = size_.new_tokens == 1 ? layers_ : 1;
    const double all = bench::seconds_of([&] {
      for (std::size_t done = 0; done < count; ++done) {
        std::byte* const layer = memory_.data() + next_++ % layers_ * layer_bytes_;
        keys_->data = layer;
        values_->data = layer + ggml_nbytes(keys_);
        ggml_graph_compute(graph_, &plan_);
      }
    });
    return all / static_cast<double>(count);
  }

  void copy_output(float* to) const { std::memcpy(to, output_->data, ggml_nbytes(output_)); }

 private:
  ggml_tensor* causal_mask(std::int64_t rows) {
    ggml_tensor* const mask = ggml_new_tensor_2d(context_.get(), GGML_TYPE_F16, size_.context, rows);
    for (std::int64_t row = 0; row < rows; ++row) {
      ggml_fp16_t* const first = static_cast<ggml_fp16_t*>(mask->data) + row * size_.context;
      ggml_fp16_t* const future = first + size_.context - size_.new_tokens + row % size_.new_tokens + 1;
      std::fill(first, future, ggml_fp32_to_fp16(0));
      std::fill(future, first + size_.context, ggml_fp32_to_fp16(-INFINITY));
    }
    return mask;
  }

  bench::shape size_;
  kvcache::detail::page_buffer arena_{std::size_t{1} << 30U};
  std::unique_ptr<ggml_context, decltype(&ggml_free)> context_{ggml_init({arena_.size(), arena_.data(), false}),
                                                               ggml_free};
  std::unique_ptr<ggml_threadpool, decltype(&ggml_threadpool_free)> pool_{nullptr, ggml_threadpool_free};
  ggml_tensor* queries_;
  ggml_tensor* keys_;
  ggml_tensor* values_;
  ggml_tensor* output_;
  ggml_cgraph* graph_;
  ggml_cplan plan_{};
  std::vector<std::uint8_t> work_;
  kvcache::detail::page_buffer memory_;
  std::size_t layer_bytes_ = 0;
  std::size_t layers_ = 0;
  std::size_t next_ = 0;
};

}  // namespace

extern "C" {

const char* version() { return ggml_version(); }

void* make(const char* format, bool is_flash, bool is_grouped, const bench::shape* size, int threads) {
  ggml_cpu_init();
  return new contender(type_named(format), is_flash, is_grouped, *size, threads);
}
void fill(void* self, const float* keys, const float* values, const float* queries, std::size_t rotation_bytes) {
  static_cast<contender*>(self)->fill(keys, values, queries, rotation_bytes);
}
double seconds(void* self) { return static_cast<contender*>(self)->seconds(); }
void output(const void* self, float* to) { static_cast<const contender*>(self)->copy_output(to); }
void destroy(void* self) { delete static_cast<contender*>(self); }
}
