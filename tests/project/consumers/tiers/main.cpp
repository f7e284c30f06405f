#include <openssl/crypto.h>
#include <xxhash.h>

#include <kvcache/tier/host_store.hpp>

/// Links only if the target brings both libraries.
int main() {
  const kvcache::host_store store({.bytes = 1 << 20});
  return store.name() == "host" && OpenSSL_version_num() != 0 && XXH_versionNumber() >= 800 ? 0 : 1;
}
