include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/kvcache)
write_basic_package_version_file(kvcache-config-version.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/kvcache TYPE INCLUDE)
install(TARGETS kvcache EXPORT kvcache-targets)
install(EXPORT kvcache-targets NAMESPACE kvcache:: DESTINATION ${package_dir})
install(FILES cmake/kvcache-config.cmake ${PROJECT_BINARY_DIR}/kvcache-config-version.cmake DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)
