#pragma once

#include <cstddef>
#include <span>

namespace quality {

/// Sums over the positions of a text.
struct score {
  double surprise = 0;  ///< −ln p of the token that came next.
  double divergence = 0;
  double agreements = 0;
  double positions = 0;

  score& operator+=(const score& more);
};

/// One position's logits, against those of the reference run.
[[nodiscard]] score compare(std::span<const float> logits, std::span<const float> reference, std::size_t next_token);

}  // namespace quality
