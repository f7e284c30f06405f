# The Python package. pip runs this, through the pyproject.toml at the root.
cmake_minimum_required(VERSION 3.24)
project(kvcache_python LANGUAGES CXX)

set(KVCACHE_PYTHON_CUDA AUTO CACHE STRING "Whether to build the CUDA back end in: ON, OFF, or AUTO for wherever there is nvcc")
set(KVCACHE_PYTHON_FORMATS f32 f16 bf16 int8 fp8_e4m3 fp8_e5m2 int4 CACHE STRING "The storage formats to compile")
option(KVCACHE_PYTHON_LATENT "Compile each format for latent attention too" ON)
option(KVCACHE_WARNINGS_AS_ERRORS "Fail on a compiler warning in the bindings" OFF)

set(KVCACHE_INSTALL ON)
add_subdirectory(../.. library)
include(tiers.cmake)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

include(cuda.cmake)

set(kernels "")
# One object a format, so that they compile side by side.
function(add_kernels backend source)
  foreach(format IN LISTS ARGN)
    add_library(${backend}_${format} OBJECT ${source})
    target_compile_definitions(${backend}_${format} PRIVATE
      KVCACHE_FORMAT=${format} KVCACHE_WITH_LATENT=$<BOOL:${KVCACHE_PYTHON_LATENT}>)
    target_link_libraries(${backend}_${format} PRIVATE kvcache::kvcache $<$<STREQUAL:${backend},cuda>:kvcache::cuda>)
    list(APPEND kernels $<TARGET_OBJECTS:${backend}_${format}>)
  endforeach()
  set(kernels ${kernels} PARENT_SCOPE)
endfunction()
add_kernels(cpu src/cpu_pools.cpp ${KVCACHE_PYTHON_FORMATS})

if(NOT without_cuda)
  add_kernels(cuda src/cuda_pools.cu ${KVCACHE_PYTHON_FORMATS})
endif()

# Of an inline function that several objects have, the linker keeps the first, so the kernels' come first.
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${kernels}
  src/cache.cpp src/kernels.cpp src/module.cpp src/sizing.cpp src/tensors.cpp src/values.cpp)
target_link_libraries(_core PRIVATE kvcache::kvcache ${CMAKE_DL_LIBS})
if(NOT without_cuda)
  target_sources(_core PRIVATE src/cuda.cu)
  target_link_libraries(_core PRIVATE kvcache::cuda)
endif()
foreach(component tiers remote)
  if(TARGET kvcache::${component})
    target_sources(_core PRIVATE src/tiers.cpp)
    target_link_libraries(_core PRIVATE kvcache::${component})
  endif()
endforeach()
if(KVCACHE_WARNINGS_AS_ERRORS)
  target_compile_options(_core PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wconversion;-Wshadow;-Werror>")
endif()
foreach(component cuda tiers remote)
  if(without_${component})
    string(TOUPPER ${component} name)
    target_compile_definitions(_core PRIVATE "KVCACHE_WITHOUT_${name}=\"${without_${component}}\"")
  endif()
endforeach()

nanobind_add_stub(stubs MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
install(TARGETS _core LIBRARY DESTINATION .)
install(FILES ${PROJECT_BINARY_DIR}/_core.pyi DESTINATION .)
