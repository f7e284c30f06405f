# Asks nvcc for C++20 in whatever links `target`. The installed package runs this too, since the answer
# depends on the consumer's CMake.
function(kvcache_require_cuda_20 target)
  if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)
    set_property(TARGET ${target} APPEND PROPERTY INTERFACE_COMPILE_FEATURES $<BUILD_INTERFACE:cuda_std_20>)
    return()
  endif()
  # Older ones know no flag for it: they drop it, or stop if a project requires its C++ standard.
  set_property(TARGET ${target} APPEND PROPERTY
    INTERFACE_COMPILE_OPTIONS $<BUILD_INTERFACE:$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>>)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
endfunction()
