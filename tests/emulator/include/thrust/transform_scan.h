#pragma once

#include <thrust/execution_policy.h>

#include <numeric>

namespace thrust {

template <class From, class To, class Term, class Add>
void transform_inclusive_scan(cuda::policy policy, From* first, From* last, To* sums, Term term, Add add) {
  emulator::enqueue(policy.stream, [=] { std::transform_inclusive_scan(first, last, sums, add, term); });
}

}  // namespace thrust
