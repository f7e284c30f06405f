#include "quality/score.hpp"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <numeric>

namespace quality {

score& score::operator+=(const score& more) {
  surprise += more.surprise;
  divergence += more.divergence;
  agreements += more.agreements;
  positions += more.positions;
  return *this;
}

prediction::prediction(std::span<const float> logits) : logarithms_(logits.size()), probabilities_(logits.size()) {
  Eigen::Map<Eigen::ArrayXd> logarithms(logarithms_.data(), std::ssize(logits));
  Eigen::Map<Eigen::ArrayXd> probabilities(probabilities_.data(), std::ssize(logits));
  logarithms = Eigen::Map<const Eigen::ArrayXf>(logits.data(), std::ssize(logits)).cast<double>();
  logarithms -= logarithms.maxCoeff(&top_);
  // Sums run in order, so that equal logits give equal bits however their buffers are aligned.
  probabilities = logarithms.exp().eval();
  const double sum = std::accumulate(probabilities_.begin(), probabilities_.end(), 0.0);
  logarithms -= std::log(sum);
  probabilities *= 1 / sum;
}

double prediction::surprise(kvcache::token_id next) const {
  return -logarithms_[std::min(static_cast<std::size_t>(next), logarithms_.size() - 1)];
}

score prediction::against(const prediction& reference, kvcache::token_id next) const {
  double divergence = 0;
  for (std::size_t i = 0; i < logarithms_.size(); ++i)
    divergence += reference.probabilities_[i] * (reference.logarithms_[i] - logarithms_[i]);
  return {.surprise = surprise(next),
          .divergence = divergence,
          .agreements = top_ == reference.top_ ? 1.0 : 0.0,
          .positions = 1};
}

}  // namespace quality
