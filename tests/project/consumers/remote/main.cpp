#include <kvcache/tier/detail/record.hpp>
#include <kvcache/tier/remote_store.hpp>

/// Needs each of the libraries, and connects to nothing.
int main() {
  const kvcache::remote_store store({.url = "valkeys://127.0.0.1"});
  const auto record = kvcache::detail::make_record({}, [](auto /*payload*/) {});
  return store.name() == "remote" && record.size() == 72 ? 0 : 1;
}
