# Makes kvcache::tiers and kvcache::remote if it can, and otherwise says why in `without_tiers` and `without_remote`.
# Nearly every Linux has xxHash and libcrypto, but not their headers. The three functions that the tiers call keep
# their interface, so prototypes/ then stands in for those.

set(prototypes ${CMAKE_CURRENT_LIST_DIR}/prototypes)

find_package(OpenSSL QUIET)
if(NOT TARGET OpenSSL::Crypto)
  find_library(KVCACHE_crypto_LIBRARY NAMES libcrypto.so.3)
  if(KVCACHE_crypto_LIBRARY)
    add_library(OpenSSL::Crypto UNKNOWN IMPORTED)
    set_target_properties(OpenSSL::Crypto PROPERTIES
      IMPORTED_LOCATION ${KVCACHE_crypto_LIBRARY} INTERFACE_COMPILE_OPTIONS -idirafter${prototypes})
  endif()
endif()

find_path(KVCACHE_xxhash_INCLUDE_DIR xxhash.h)
find_library(KVCACHE_xxhash_LIBRARY NAMES xxhash libxxhash.so.0)
if(KVCACHE_xxhash_LIBRARY AND NOT KVCACHE_xxhash_INCLUDE_DIR)
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_LIBRARIES ${KVCACHE_xxhash_LIBRARY})
  set(CMAKE_REQUIRED_QUIET ON)
  # Before 0.8, XXH3 gave other hashes. This function came with 0.8.1.
  check_cxx_source_compiles("extern \"C\" void XXH3_generateSecret_fromSeed(); int main() { XXH3_generateSecret_fromSeed(); }"
    KVCACHE_XXHASH_IS_STABLE)
  unset(CMAKE_REQUIRED_LIBRARIES)
  if(KVCACHE_XXHASH_IS_STABLE)
    add_library(kvcache_xxhash UNKNOWN IMPORTED)
    set_target_properties(kvcache_xxhash PROPERTIES
      IMPORTED_LOCATION ${KVCACHE_xxhash_LIBRARY} INTERFACE_COMPILE_OPTIONS -idirafter${prototypes})
  endif()
endif()

foreach(component tiers remote)
  kvcache_add_tier_targets(${component})
  if(kvcache_missing)
    list(TRANSFORM kvcache_missing REPLACE "^(crypto|ssl)$" "OpenSSL (libssl-dev)")
    list(TRANSFORM kvcache_missing REPLACE "^xxhash$" "xxHash 0.8 (libxxhash-dev)")
    list(TRANSFORM kvcache_missing REPLACE "^hiredis$" "hiredis 1.0 (libhiredis-dev)")
    list(REMOVE_DUPLICATES kvcache_missing)
    list(JOIN kvcache_missing " and " missing)
    set(without_${component} "it was built without ${missing}. Install that, and then kvcache again")
    message(STATUS "The package will not have the component ${component}, which needs ${missing}")
  endif()
endforeach()
