# What the consumers share: one of three ways to get the library, whose headers then get no leniency.
if(KVCACHE_SOURCE)
  add_subdirectory(${KVCACHE_SOURCE} kvcache)
elseif(KVCACHE_URL)
  include(FetchContent)
  FetchContent_Declare(kvcache GIT_REPOSITORY ${KVCACHE_URL} GIT_TAG main)
  FetchContent_MakeAvailable(kvcache)
else()
  find_package(kvcache CONFIG REQUIRED ${components})
endif()

set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wconversion;-Wshadow;-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Wconversion,-Wshadow,-Werror;--Werror=all-warnings>")
