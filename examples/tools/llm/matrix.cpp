#include "llm/matrix.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <atomic>
#include <kvcache/core/float16.hpp>

namespace llm {
namespace {

using panel_matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

constexpr std::size_t task_rows = 96;

Eigen::Index signed_size(std::size_t size) { return static_cast<Eigen::Index>(size); }

template <class Number>
void convert(const std::byte* data, std::size_t first, std::span<float> values) {
  const auto* numbers = reinterpret_cast<const Number*>(data) + first;
  std::transform(numbers, numbers + values.size(), values.begin(),
                 [](Number number) { return static_cast<float>(number); });
}

}  // namespace

void matrix::read_rows(std::size_t first, std::span<float> values) const {
  if (type == number_type::f32) convert<float>(data, first * columns, values);
  if (type == number_type::f16) convert<Eigen::half>(data, first * columns, values);
  if (type == number_type::bf16) convert<kvcache::bfloat16>(data, first * columns, values);
}

void matrix::multiply(const kvcache::cpu_context& cpu, std::span<const float> input, std::vector<float>& output,
                      rounding mode) const {
  const std::size_t tokens = input.size() / columns;
  output.resize(tokens * rows);
  const Eigen::Map<const Eigen::MatrixXf> inputs(input.data(), signed_size(columns), signed_size(tokens));
  Eigen::Map<Eigen::MatrixXf> outputs(output.data(), signed_size(rows), signed_size(tokens));

  const bool is_by_token = mode == rounding::same_in_any_batch;
  const std::size_t panel_rows = is_by_token ? 8 : task_rows;
  std::atomic<std::size_t> next_row = 0;
  cpu.parallel_for(tokens == 0 ? 0 : cpu.threads(), [&](int /*thread*/) {
    panel_matrix panel;  // converted once, and in the CPU's cache while every token is multiplied by it
    for (std::size_t task = next_row.fetch_add(task_rows); task < rows; task = next_row.fetch_add(task_rows)) {
      for (std::size_t row = task; row < std::min(rows, task + task_rows); row += panel_rows) {
        const std::size_t count = std::min(panel_rows, rows - row);
        panel.resize(signed_size(count), signed_size(columns));
        read_rows(row, {panel.data(), count * columns});
        if (!is_by_token) outputs.middleRows(signed_size(row), panel.rows()).noalias() = panel * inputs;
        for (Eigen::Index token = 0; is_by_token && token < inputs.cols(); ++token) {
          outputs.col(token).segment(signed_size(row), panel.rows()).noalias() = panel * inputs.col(token);
        }
      }
    }
  });
}

}  // namespace llm
