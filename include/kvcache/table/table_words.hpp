#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kvcache/core/detail/arithmetic.hpp"
#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/step_plan.hpp"

namespace kvcache {

/// The array of 32-bit words that holds a cache's block tables, initially zero. It tracks which 64-byte lines have
/// changed, so that a back end can update its own copy without knowing the table's layout.
class table_words {
 public:
  explicit table_words(std::int64_t size) : words_(detail::round_up(size, line)), is_dirty_(words_.size() / line) {
    dirty_.reserve(static_cast<std::size_t>(is_dirty_.size()));
  }

  [[nodiscard]] const std::int32_t* data() const noexcept { return words_.data(); }
  [[nodiscard]] std::int64_t size() const noexcept { return words_.size(); }
  [[nodiscard]] std::int32_t operator[](std::int64_t index) const noexcept { return words_[index]; }

  void set(std::int64_t index, std::int32_t value) noexcept {
    words_[index] = value;
    const auto changed = static_cast<std::int64_t>(static_cast<std::uint64_t>(index) / line);
    if (is_dirty_[changed]) return;
    is_dirty_[changed] = true;
    dirty_.push_back(changed);
  }

  /// Replaces `edits` with the lines that changed since the last call.
  void take_edits(std::vector<table_edit>& edits) {
    edits.resize(dirty_.size());
    for (table_edit& edit : edits) {
      const std::int64_t changed = dirty_.back();
      dirty_.pop_back();
      is_dirty_[changed] = false;
      edit.first_word = changed * line;
      std::copy_n(data() + edit.first_word, line, edit.words);
    }
  }

 private:
  static constexpr int line = table_edit::line_words;

  detail::fixed_array<std::int32_t> words_;
  detail::fixed_array<bool> is_dirty_;  // [line]
  std::vector<std::int64_t> dirty_;
};

}  // namespace kvcache
