cmake_minimum_required(VERSION 3.20)
project(roi VERSION 0.2.0 DESCRIPTION "RDMA over IP in user space" LANGUAGES C)

# CMake sets this itself only from 3.21.
string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" PROJECT_IS_TOP_LEVEL)

include(GNUInstallDirs)
include(cmake/options.cmake)
include(cmake/libraries.cmake)

add_subdirectory(src)
include(cmake/install.cmake)
if(PROJECT_IS_TOP_LEVEL)
	add_subdirectory(bench)
	include(cmake/package.cmake)
endif()

if(ROI_TESTS)
	enable_testing()
	add_subdirectory(tests)
endif()
