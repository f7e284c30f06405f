include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/kvcache)
write_basic_package_version_file(kvcache-config-version.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/kvcache TYPE INCLUDE REGEX "include/kvcache/(cuda|interop/detail)|\\.cuh$" EXCLUDE)
install(TARGETS kvcache EXPORT kvcache-targets)
if(KVCACHE_WITH_CUDA)
  install(DIRECTORY include/kvcache TYPE INCLUDE FILES_MATCHING PATTERN "*.cuh")
  install(FILES cmake/cuda-standard.cmake DESTINATION ${package_dir})
  install(TARGETS kvcache_cuda EXPORT kvcache-targets)
endif()
install(EXPORT kvcache-targets NAMESPACE kvcache:: DESTINATION ${package_dir})
install(FILES cmake/kvcache-config.cmake cmake/tier-dependencies.cmake
  ${PROJECT_BINARY_DIR}/kvcache-config-version.cmake DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)
