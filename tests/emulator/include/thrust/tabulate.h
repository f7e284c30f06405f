#pragma once

#include <thrust/execution_policy.h>

namespace thrust {

template <class T, class Element>
void tabulate(cuda::policy policy, T* first, T* last, Element element) {
  emulator::enqueue(policy.stream, [=] {
    for (std::ptrdiff_t index = last - first; index-- > 0;) first[index] = element(index);
  });
}

}  // namespace thrust
