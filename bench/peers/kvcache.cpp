// Our side of compare.py, and the probes of the machine, as C functions.

#include <algorithm>
#include <cstddef>
#include <string_view>

#include "machine_limits.hpp"
#include "peers/shape.hpp"
#include "workload.hpp"

namespace {

kvcache::cpu_context& cpu() {
  static kvcache::cpu_context context;
  return context;
}

const bench::machine_limits& limits() {
  static const bench::machine_limits probes(cpu());
  return probes;
}

}  // namespace

extern "C" {

int threads() { return cpu().threads(); }
const char* instructions() {
  return name_of(cpu().instructions()).data();
}  // NOLINT(*-stringview-data-usage): a literal
double bytes_per_second() { return limits().bytes_per_second(); }
double flops_per_second() { return limits().flops_per_second(); }

/// The tensors are [token][head][channel].
bench::workload* make(const char* format, const bench::shape* size, const float* keys, const float* values,
                      const float* queries) {
  const auto stored = static_cast<std::size_t>(size->stored_values());
  const bool is_token_major = std::string_view(format) == "f16-token-major";
  return bench::make_workload(
             {.query_heads = size->query_heads,
              .kv_heads = size->kv_heads,
              .head_size = size->head_size,
              .lengths = {size->context},
              .new_tokens = size->new_tokens,
              .format = is_token_major ? "f16" : format,
              .tensors = is_token_major ? bench::layout::flashinfer_nhd : bench::layout::own},
             cpu(), {{keys, stored}, {values, stored}, {queries, static_cast<std::size_t>(size->query_values())}})
      .release();
}

double seconds(bench::workload* work) { return work->time_attend(cpu()); }
double layer_bytes(const bench::workload* work) { return work->layer_bytes(); }
void output(const bench::workload* work, float* to) { std::copy(work->output().begin(), work->output().end(), to); }
void destroy(bench::workload* work) { delete work; }
}
