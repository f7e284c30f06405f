#pragma once

#include <cstdint>
#include <utility>

#include "kvcache/core/detail/fixed_array.hpp"
#include "kvcache/core/error.hpp"
#include "kvcache/core/step_plan.hpp"

namespace kvcache::detail {

/// An encoder's keys are a sequence of their own. This says which one each decoding sequence reads.
class encoder_links {
 public:
  explicit encoder_links(int sequences) : links_(sequences) {}

  [[nodiscard]] bool has_encoder(int sequence) const noexcept { return links_[sequence].length != 0; }

  /// Throws if any sequence reads this one.
  void require_unread(int sequence, const char* verb) const {
    require(links_[sequence].readers == 0, "cannot ", verb, " sequence ", sequence, ": it is the encoder of ",
            links_[sequence].readers, " live sequences");
  }

  void attach(int sequence, int encoder, std::int32_t length) noexcept {
    links_[sequence].encoder = encoder;
    links_[sequence].length = length;
    ++links_[encoder].readers;
    ++attached_;
  }

  void fork(int parent, int child) noexcept {
    if (has_encoder(parent)) attach(child, links_[parent].encoder, links_[parent].length);
  }

  void detach(int sequence) noexcept {
    if (std::exchange(links_[sequence].length, 0) == 0) return;
    --links_[links_[sequence].encoder].readers;
    --attached_;
  }

  void list_encoders(step_plan& plan) const {
    plan.encoder_rows.clear();
    if (attached_ == 0) return;
    for (const batch_row& row : plan.rows) {
      const link& read = links_[row.table_row];
      plan.encoder_rows.push_back({read.encoder, row.first_token, read.length != 0 ? row.tokens : 0, read.length});
    }
  }

 private:
  struct link {
    std::int32_t encoder;
    std::int32_t length;  // of the encoder's keys, or 0 without any
    std::int32_t readers;
  };

  fixed_array<link> links_;  // [sequence]
  std::int32_t attached_ = 0;
};

}  // namespace kvcache::detail
