# Finds the libraries of the examples, tests and benchmarks. Those that are missing are listed, as
# conda-forge packages, in missing-packages.txt, from which the scripts install them into build/deps.

list(APPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/build/deps)
set(missing_packages "")

# For a library that has no CMake package: `name` becomes its target.
macro(kvcache_find_plain name header library)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY NAMES ${library})
  if(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    add_library(${name} UNKNOWN IMPORTED)
    set_target_properties(${name} PROPERTIES
      IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
  else()
    list(APPEND missing_packages ${ARGN})
  endif()
endmacro()

macro(kvcache_find name version package)
  find_package(${name} ${version} CONFIG QUIET)
  if(NOT ${name}_FOUND)
    list(APPEND missing_packages ${package})
  endif()
endmacro()

if(KVCACHE_BUILD_EXAMPLES OR KVCACHE_BUILD_TESTS)
  kvcache_find(CLI11 2.1 cli11=2.4.2)
  kvcache_find(Eigen3 3.4 eigen=3.4.0)
  kvcache_find(nlohmann_json 3.11 nlohmann_json=3.11.3)
  kvcache_find_plain(pcre2 pcre2.h pcre2-8 pcre2=10.44)
  # The library that comes with the curl program serves, if only its headers have to be fetched.
  kvcache_find_plain(libcurl curl/curl.h "curl;libcurl.so.4" libcurl=8)
  find_program(KVCACHE_JINJA_PYTHON python3 DOC "The Python, with jinja2, in which kvcache-decode runs chat templates")
endif()

kvcache_add_tier_targets(remote)
list(TRANSFORM kvcache_missing REPLACE "^(crypto|ssl)$" openssl=3)
list(TRANSFORM kvcache_missing REPLACE xxhash xxhash=0.8.3)
list(TRANSFORM kvcache_missing REPLACE hiredis libhiredis=1.3.0)
list(REMOVE_DUPLICATES kvcache_missing)
list(APPEND missing_packages ${kvcache_missing})

# These builds are old enough to link against the libstdc++ of g++ 12.
if(KVCACHE_BUILD_TESTS)
  kvcache_find(Catch2 3 catch2=3.5.4)
endif()
if(KVCACHE_BUILD_BENCHMARKS)
  kvcache_find(benchmark 1.7 benchmark=1.8.4)
endif()

list(JOIN missing_packages " " missing_packages)
file(WRITE ${PROJECT_BINARY_DIR}/missing-packages.txt "${missing_packages}")
if(missing_packages)
  message(FATAL_ERROR "Missing libraries: ${missing_packages}\n"
    "Install them, or run scripts/build, which fetches them without root.")
endif()
