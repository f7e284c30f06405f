# Settings for the project's own CUDA programs.

if(KVCACHE_QUICK)
  set(CMAKE_CUDA_ARCHITECTURES 80-virtual)
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real)
  set(KVCACHE_EXAMPLE_ARCHITECTURES 80) # half the build time; later GPUs compile its PTX
  # The tests make machine code for both from one PTX.
  set(KVCACHE_TEST_ARCHITECTURES OFF)
  set(KVCACHE_TEST_CODE "-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]")
else()
  set(KVCACHE_EXAMPLE_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
  set(KVCACHE_TEST_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

# The emulator reads each program's PTX for compute_80.
if(KVCACHE_BUILD_TESTS)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--no-compress>)
endif()

list(JOIN KVCACHE_WARNINGS "," host_warnings)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${host_warnings}>")
if(KVCACHE_WARNINGS_AS_ERRORS)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

# Adds the given .cu files to a target as one translation unit. UNITY_BUILD does this for CUDA only from CMake 3.31 on.
# scripts/lint recognises a unity source by its folder, Unity/.
function(kvcache_add_cuda_unity_source target)
  list(TRANSFORM ARGN REPLACE "^.+$" "#include \"${CMAKE_CURRENT_SOURCE_DIR}/\\0\"" OUTPUT_VARIABLE includes)
  list(JOIN includes "\n" includes)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/Unity/${target}.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT "@includes@\n" @ONLY)
  target_sources(${target} PRIVATE ${source})
endfunction()
