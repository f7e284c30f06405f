# Included in llama.cpp's project by `scripts/llama-cpp check`. The server and the command lines take most of the build's
# time and none of a model's, so they are left unoptimised.
function(kvcache_leave_unoptimised)
  foreach(target cpp-httplib llama-common llama-server-impl mtmd server-context)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL kvcache_leave_unoptimised)
