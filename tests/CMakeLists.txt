include(${PROJECT_SOURCE_DIR}/cmake/tests.cmake)

find_package(PkgConfig REQUIRED)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
	get_filename_component(directory ${suite} DIRECTORY)
	add_subdirectory(${directory})
endforeach()
