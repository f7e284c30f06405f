#pragma once

#include <cstddef>
#include <kvcache/core/ids.hpp>
#include <span>
#include <vector>

namespace quality {

/// Sums over the positions of a text.
struct score {
  double surprise = 0;  ///< −ln p of the token that came next.
  double divergence = 0;
  double agreements = 0;
  double positions = 0;

  score& operator+=(const score& more);
};

/// One position's probabilities. They are in double, because a good format's divergence is below the rounding of
/// a float's sum.
class prediction {
 public:
  explicit prediction(std::span<const float> logits);

  [[nodiscard]] double surprise(kvcache::token_id next) const;
  [[nodiscard]] score against(const prediction& reference, kvcache::token_id next) const;

 private:
  std::vector<double> logarithms_;
  std::vector<double> probabilities_;
  std::ptrdiff_t top_ = 0;
};

}  // namespace quality
