#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kvcache/table/block_table.hpp"
#include "kvcache/table/table_view.hpp"

namespace kvcache::detail {

template <block_table Table>
using group_table_of = group_table<decltype(std::declval<const Table&>().locator())>;

/// Holds the block tables of every layer group in one array: first the words that the `Table` policy lays out, and then
/// the size of each row.
template <block_table Table>
class table_store {
 public:
  /// `shape.rows` must be `sequences` times the number of layer groups.
  table_store(table_shape shape, int sequences)
      : table_(shape),
        locator_(table_.locator()),
        first_size_(table_.words()),
        sequences_(sequences),
        words_(first_size_ + shape.rows) {}

  [[nodiscard]] const Table& policy() const noexcept { return table_; }
  [[nodiscard]] std::int64_t words() const noexcept { return words_.size(); }

  /// A view of one group's table in `words`, a back end's copy of the array, which `take_edits` keeps up to date.
  [[nodiscard]] group_table_of<Table> view(int group, const std::int32_t* words) const noexcept {
    return group_table_of<Table>(words, words + first_size_, locator_, sequences_).of_group(group);
  }
  [[nodiscard]] group_table_of<Table> view(int group) const noexcept { return view(group, words_.data()); }

  // These two equal `view(group).size` and `view(group).entry`, without the cost of building the view.
  [[nodiscard]] std::int32_t size(int group, int sequence) const noexcept {
    return words_[first_size_ + (group * sequences_ + sequence)];
  }
  [[nodiscard]] table_entry entry(int group, int sequence, std::int32_t index) const noexcept {
    const std::int64_t word = locator_(words_.data(), group * sequences_ + sequence, index);
    return {block_id{words_[word]}, words_[word + 1]};
  }

  void resize(int group, int sequence, std::int32_t size) noexcept {
    const std::int32_t row = group * sequences_ + sequence;
    if (size == words_[first_size_ + row]) return;
    table_.resize(words_, row, words_[first_size_ + row], size);
    words_.set(first_size_ + row, size);
  }

  void set(int group, int sequence, std::int32_t index, table_entry entry) noexcept {
    const std::int64_t word = locator_(words_.data(), group * sequences_ + sequence, index);
    words_.set(word, index_of(entry.block));
    words_.set(word + 1, entry.first_position);
  }

  void take_edits(std::vector<table_edit>& edits) { words_.take_edits(edits); }

 private:
  Table table_;
  decltype(std::declval<const Table&>().locator()) locator_;
  std::int64_t first_size_;
  int sequences_;
  table_words words_;
};

}  // namespace kvcache::detail
