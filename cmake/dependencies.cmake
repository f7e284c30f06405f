# Finds the libraries of the examples, tests and benchmarks. Those that are missing are listed, as
# conda-forge packages, in missing-packages.txt, from which the scripts install them into build/deps.

list(APPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/build/deps)
set(missing_packages "")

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

  find_path(PCRE2_INCLUDE_DIR pcre2.h)
  find_library(PCRE2_LIBRARY pcre2-8)
  if(PCRE2_INCLUDE_DIR AND PCRE2_LIBRARY)
    add_library(pcre2 UNKNOWN IMPORTED)
    set_target_properties(pcre2 PROPERTIES
      IMPORTED_LOCATION ${PCRE2_LIBRARY}
      INTERFACE_INCLUDE_DIRECTORIES ${PCRE2_INCLUDE_DIR}
      INTERFACE_COMPILE_DEFINITIONS PCRE2_CODE_UNIT_WIDTH=8)
  else()
    list(APPEND missing_packages pcre2=10.44)
  endif()
endif()

# These two builds are old enough to link against the libstdc++ of g++ 12.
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
