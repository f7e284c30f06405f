#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kvcache/core/error.hpp"

namespace kvcache::conformance {

/// A policy broke the rule that the message names.
class failure : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace kvcache::conformance

namespace kvcache::detail {

template <class... Parts>
void expect(bool holds, Parts... parts) {
  require<conformance::failure>(holds, parts...);
}

/// A random number generator that gives the same numbers on every platform, so that a failure can be reproduced.
class seeded_random {
 public:
  template <class Number>
  Number below(Number limit) {
    return static_cast<Number>(engine_() % static_cast<std::uint64_t>(limit));
  }

  template <class T>
  T take_from(std::vector<T>& items) {
    std::swap(items[below(items.size())], items.back());
    const T item = items.back();
    items.pop_back();
    return item;
  }

 private:
  std::mt19937_64 engine_{1};
};

}  // namespace kvcache::detail
