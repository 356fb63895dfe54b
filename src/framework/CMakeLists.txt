file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
add_library(roi SHARED ${sources})
add_library(roi::roi ALIAS roi)
target_include_directories(roi
	PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
	PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(roi PRIVATE -Wconversion)
target_link_libraries(roi PRIVATE roi_soft roi_fabric roi_base)
roi_direct_calls(roi)

set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/libroi.map)
# The library's threads last as long as the process, so dlclose() must not unmap it.
target_link_options(roi PRIVATE
	LINKER:--version-script=${version_script} LINKER:-z,nodelete LINKER:-z,now LINKER:-Bsymbolic-functions)
set_target_properties(roi PROPERTIES
	VERSION 1.0.0 SOVERSION 1 LINK_DEPENDS ${version_script})
