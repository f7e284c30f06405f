#include "quality/score.hpp"

#include <Eigen/Core>
#include <cmath>

namespace quality {

score& score::operator+=(const score& more) {
  surprise += more.surprise;
  divergence += more.divergence;
  agreements += more.agreements;
  positions += more.positions;
  return *this;
}

score compare(std::span<const float> logits, std::span<const float> reference, std::size_t next_token) {
  // In double, because a good format's divergence is below the rounding of a float's sum.
  const auto log_softmax = [](std::span<const float> values, Eigen::Index& top) -> Eigen::ArrayXd {
    Eigen::ArrayXd shifted = Eigen::Map<const Eigen::ArrayXf>(values.data(), std::ssize(values)).cast<double>();
    shifted -= shifted.maxCoeff(&top);
    return shifted - std::log(shifted.exp().sum());
  };
  Eigen::Index top = 0;
  Eigen::Index reference_top = 0;
  const Eigen::ArrayXd found = log_softmax(logits, top);
  const Eigen::ArrayXd expected = log_softmax(reference, reference_top);
  return {.surprise = -found[static_cast<Eigen::Index>(next_token)],
          .divergence = (expected.exp() * (expected - found)).sum(),
          .agreements = top == reference_top ? 1.0 : 0.0,
          .positions = 1};
}

}  // namespace quality
