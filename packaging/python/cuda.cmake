# Enables CUDA as KVCACHE_PYTHON_CUDA says, or says why not in `without_cuda`.

if(NOT KVCACHE_PYTHON_CUDA)
  set(without_cuda "it was built with KVCACHE_PYTHON_CUDA=OFF")
  return()
endif()

if(KVCACHE_PYTHON_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
  endif()
  if(NOT nvcc_version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    set(without_cuda "it was built without a working nvcc 12 or later. Put one on the PATH, and install kvcache again")
    return()
  endif()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for this machine's GPUs. Without one, PTX, which a driver compiles for any from the A100 on.
  execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET TIMEOUT 20)
  if(no_gpu)
    set(CMAKE_CUDA_ARCHITECTURES 80-virtual)
  else()
    set(CMAKE_CUDA_ARCHITECTURES native)
  endif()
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
enable_language(CUDA)
# That is for the host's code, which only launches.
string(REPLACE -O3 -O1 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
