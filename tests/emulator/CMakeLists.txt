add_custom_target(emulated_tests)
if(NOT KVCACHE_BUILD_CUDA)
  add_test(NAME "emulated/not built" COMMAND ${CMAKE_COMMAND} -E echo "skipped: it needs nvcc, and KVCACHE_BUILD_CUDA")
  set_tests_properties("emulated/not built" PROPERTIES LABELS emulated SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

# Objects, because a weak reference would not pull them out of an archive.
add_library(emulator OBJECT
  instructions/accesses.cpp instructions/bits.cpp instructions/collectives.cpp instructions/comparisons.cpp
  instructions/conversions.cpp instructions/floats.cpp instructions/instructions.cpp instructions/integers.cpp
  instructions/matrices.cpp instructions/moves.cpp
  machine/block_memory.cpp machine/global_memory.cpp machine/grid.cpp machine/warp.cpp
  ptx/decode.cpp ptx/module.cpp ptx/reconvergence.cpp ptx/statement.cpp ptx/symbols.cpp
  runtime/device_calls.cpp runtime/kernel_calls.cpp runtime/memory_calls.cpp runtime/stream.cpp runtime/stream_calls.cpp
  runtime/virtual_memory.cpp)
target_include_directories(emulator PUBLIC ..)
target_include_directories(emulator SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(emulator PUBLIC Threads::Threads)
# Integers wrap, floats are rounded where the PTX says, and loops over lanes become vector code.
target_compile_options(emulator PRIVATE
  -O2 ${KVCACHE_NATIVE_FLAGS} -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math)

# Links the objects of a CUDA program a second time, with the emulator in place of the CUDA runtime.
function(kvcache_emulate name program)
  get_target_property(libraries ${program} LINK_LIBRARIES)
  add_executable(${name} $<TARGET_OBJECTS:${program}>)
  target_link_libraries(${name} PRIVATE ${libraries} emulator)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
  add_dependencies(emulated_tests ${name})
endfunction()

kvcache_emulate(test_emulated test_gpu)
kvcache_add_cases(test_emulated emulated)

kvcache_emulate(decode_emulated kvcache-decode)
kvcache_add_script(emulated "kvcache-decode" decode/test_cuda.py $<TARGET_FILE:decode_emulated>)

kvcache_emulate(own_kernel_emulated kvcache-own-kernel)
add_test(NAME "emulated/own kernel example" COMMAND own_kernel_emulated)
set_tests_properties("emulated/own kernel example" PROPERTIES LABELS emulated)

add_subdirectory(checks)
