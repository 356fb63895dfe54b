# The headers, and what lets other builds find libroi. Both package files find the rest by relative
# paths, so an install can be moved. Each binary is installed where it is defined.

include(CMakePackageConfigHelpers)

install(DIRECTORY include/roi TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

file(RELATIVE_PATH includedir_from_libdir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/roi.pc.in roi.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/roi.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/roi)
install(TARGETS roi EXPORT roi INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT roi NAMESPACE roi:: FILE roiConfig.cmake DESTINATION ${package_directory})
write_basic_package_version_file(roiConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/roiConfigVersion.cmake DESTINATION ${package_directory})
