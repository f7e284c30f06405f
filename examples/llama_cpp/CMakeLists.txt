# libggml-kvcache, a plug-in for an unpatched llama.cpp. A project of its own: see docs/engines.md.
cmake_minimum_required(VERSION 3.21)
project(ggml-kvcache LANGUAGES CXX)

set(LLAMA_CPP_SOURCE "" CACHE PATH "The source folder that your llama.cpp was built from")
set(ggml ${LLAMA_CPP_SOURCE}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-cpu/traits.h)
  message(FATAL_ERROR "Set LLAMA_CPP_SOURCE to the source folder that your llama.cpp was built from. "
    "'${LLAMA_CPP_SOURCE}' has no ggml/src/ggml-cpu/traits.h.")
endif()
if(WIN32)
  message(FATAL_ERROR "The plug-in needs a function that ggml does not export on Windows.")
endif()
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

# What `ggml_commit()` and `ggml_version()` say in a build of this source.
set(commit unknown)
find_package(Git QUIET)
if(Git_FOUND AND EXISTS ${LLAMA_CPP_SOURCE}/.git)
  execute_process(COMMAND ${GIT_EXECUTABLE} rev-parse HEAD WORKING_DIRECTORY ${LLAMA_CPP_SOURCE}
    OUTPUT_VARIABLE head OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(NOT failed)
    set(commit ${head})
    execute_process(COMMAND ${GIT_EXECUTABLE} rev-parse --absolute-git-dir WORKING_DIRECTORY ${LLAMA_CPP_SOURCE}
      OUTPUT_VARIABLE git_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
    file(GLOB moved_by_a_pull ${git_folder}/HEAD ${git_folder}/logs/HEAD)
  endif()
endif()
file(STRINGS ${ggml}/CMakeLists.txt version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) [0-9]+\\)")
list(TRANSFORM version REPLACE "[^0-9]" "")
list(JOIN version . version)
if(NOT version)
  message(FATAL_ERROR "'${LLAMA_CPP_SOURCE}' is too old: its ggml has no version.")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ggml}/CMakeLists.txt ${moved_by_a_pull})

add_subdirectory(../.. kvcache)

add_library(ggml-kvcache MODULE flash_attention.cpp host.cpp plugin.cpp)
set_target_properties(ggml-kvcache PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
set_source_files_properties(host.cpp PROPERTIES
  COMPILE_DEFINITIONS "BUILT_FOR_COMMIT=\"${commit}\";BUILT_FOR_VERSION=\"${version}\"")
target_include_directories(ggml-kvcache SYSTEM PRIVATE ${ggml}/include ${ggml}/src ${ggml}/src/ggml-cpu)
target_compile_options(ggml-kvcache PRIVATE $<$<CONFIG:Release>:-O2>) # the kernels are unrolled already
target_link_libraries(ggml-kvcache PRIVATE kvcache::kvcache ${CMAKE_DL_LIBS})
target_link_options(ggml-kvcache PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--no-undefined>)
