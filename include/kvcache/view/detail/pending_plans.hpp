#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "kvcache/core/step_plan.hpp"

namespace kvcache::detail {

/// A queue of the plans whose attention mass is on its way to the host. It keeps what `manager::observe` reads
/// of them, in memory that it reuses.
class pending_plans {
 public:
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] const step_plan& front() const noexcept { return plans_.front(); }

  /// Adds the plan if `fetch()` returns true.
  void push_if(const step_plan& plan, const auto& fetch) {
    if (size_ == plans_.size()) plans_.emplace_back();
    step_plan& copy = plans_[size_];
    copy.sequences = plan.sequences;
    copy.rows = plan.rows;
    copy.masses = plan.masses;
    copy.mass_groups = plan.mass_groups;
    copy.mass_positions = plan.mass_positions;
    if (fetch()) ++size_;
  }

  void pop() noexcept {
    --size_;
    for (std::size_t index = 0; index < size_; ++index) std::swap(plans_[index], plans_[index + 1]);
  }

 private:
  std::vector<step_plan> plans_;
  std::size_t size_ = 0;
};

}  // namespace kvcache::detail
