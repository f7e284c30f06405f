# Included in llama.cpp's project by `scripts/llama-cpp check`. All but ggml takes most of the build's time and little of a
# model's, so it is left unoptimised, and the standard headers are compiled once for each of its large libraries.
function(kvcache_leave_unoptimised)
  foreach(target cpp-httplib llama llama-common llama-server-impl mtmd server-context)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
  foreach(target llama llama-common mtmd server-context)
    foreach(header algorithm filesystem fstream functional map memory random regex set sstream unordered_map vector)
      target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
    endforeach()
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL kvcache_leave_unoptimised)
