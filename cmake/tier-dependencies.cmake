# Finds the libraries of kvcache::tiers and kvcache::remote, in the project and in an installed package alike.
# Those that are missing are listed in `kvcache_missing`.

macro(kvcache_import name header)
  if(NOT TARGET kvcache_${name})
    find_path(KVCACHE_${name}_INCLUDE_DIR ${header})
    find_library(KVCACHE_${name}_LIBRARY ${name})
    if(KVCACHE_${name}_INCLUDE_DIR AND KVCACHE_${name}_LIBRARY)
      add_library(kvcache_${name} UNKNOWN IMPORTED GLOBAL)
      set_target_properties(kvcache_${name} PROPERTIES
        IMPORTED_LOCATION ${KVCACHE_${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${KVCACHE_${name}_INCLUDE_DIR})
    else()
      list(APPEND kvcache_missing ${name})
    endif()
  endif()
endmacro()

# OpenSSL's own targets know what a static build needs on each system.
macro(kvcache_find_openssl name target)
  find_package(OpenSSL QUIET)
  if(NOT TARGET ${target})
    list(APPEND kvcache_missing ${name})
  endif()
endmacro()

macro(kvcache_find_for_tiers)
  kvcache_find_openssl(crypto OpenSSL::Crypto)
  kvcache_import(xxhash xxhash.h)
endmacro()

macro(kvcache_find_for_remote)
  kvcache_find_for_tiers()
  kvcache_find_openssl(ssl OpenSSL::SSL)
  kvcache_import(hiredis hiredis/sockcompat.h) # which hiredis 0.14 lacks
endmacro()

# Adds the targets that `components` names and whose libraries are there.
function(kvcache_add_tier_targets components)
  set(kvcache_missing "")
  if("tiers" IN_LIST components OR "remote" IN_LIST components)
    kvcache_find_for_tiers()
    if(NOT kvcache_missing AND NOT TARGET kvcache::tiers)
      add_library(kvcache::tiers INTERFACE IMPORTED GLOBAL)
      target_link_libraries(kvcache::tiers INTERFACE kvcache::kvcache OpenSSL::Crypto kvcache_xxhash)
    endif()
  endif()
  if("remote" IN_LIST components)
    kvcache_find_for_remote()
    if(NOT kvcache_missing AND NOT TARGET kvcache::remote)
      add_library(kvcache::remote INTERFACE IMPORTED GLOBAL)
      target_link_libraries(kvcache::remote INTERFACE kvcache_hiredis OpenSSL::SSL kvcache::tiers
        $<$<PLATFORM_ID:Windows>:ws2_32>)
    endif()
  endif()
  list(REMOVE_DUPLICATES kvcache_missing)
  set(kvcache_missing "${kvcache_missing}" PARENT_SCOPE)
endfunction()
