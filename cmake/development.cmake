# Settings for the project's own programs. None of them reaches a consumer.

option(KVCACHE_WARNINGS_AS_ERRORS "Fail on a compiler warning" OFF)
option(KVCACHE_QUICK "Compile fewer combinations of format and target: see CONTRIBUTING.md" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

set(KVCACHE_WARNINGS -Wall -Wextra -Wconversion -Wshadow)
if(KVCACHE_WARNINGS_AS_ERRORS)
  list(APPEND KVCACHE_WARNINGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${KVCACHE_WARNINGS};-Wpedantic>")

# For a program's own arithmetic, such as a model's matrix products. The library needs no such flag.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native KVCACHE_HAS_MARCH_NATIVE)
set(KVCACHE_NATIVE_FLAGS $<$<BOOL:${KVCACHE_HAS_MARCH_NATIVE}>:-march=native>)
