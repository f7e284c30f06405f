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

macro(kvcache_find_for_tiers)
  kvcache_import(crypto openssl/evp.h)
  kvcache_import(xxhash xxhash.h)
endmacro()

macro(kvcache_find_for_remote)
  kvcache_find_for_tiers()
  kvcache_import(ssl openssl/ssl.h)
  kvcache_import(hiredis hiredis/sockcompat.h) # which hiredis 0.14 lacks
endmacro()

# Adds the targets that `components` names and whose libraries are there.
function(kvcache_add_tier_targets components)
  set(kvcache_missing "")
  if("tiers" IN_LIST components OR "remote" IN_LIST components)
    kvcache_find_for_tiers()
    if(NOT kvcache_missing AND NOT TARGET kvcache::tiers)
      add_library(kvcache::tiers INTERFACE IMPORTED GLOBAL)
      target_link_libraries(kvcache::tiers INTERFACE kvcache::kvcache kvcache_crypto kvcache_xxhash)
    endif()
  endif()
  if("remote" IN_LIST components)
    kvcache_find_for_remote()
    if(NOT kvcache_missing AND NOT TARGET kvcache::remote)
      add_library(kvcache::remote INTERFACE IMPORTED GLOBAL)
      target_link_libraries(kvcache::remote INTERFACE kvcache_hiredis kvcache_ssl kvcache::tiers)
    endif()
  endif()
  list(REMOVE_DUPLICATES kvcache_missing)
  set(kvcache_missing "${kvcache_missing}" PARENT_SCOPE)
endfunction()
