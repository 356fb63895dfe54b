# The checker, which libroi loads on demand, and the hooks that `roi run --check` preloads.
if(NOT TARGET found::dw)
	roi_leave_out("the checker" "libdw")
	return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(roi-check MODULE ${sources})
roi_source_target(roi-check)
target_link_libraries(roi-check PRIVATE roi roi_wire roi_base found::dw)
target_link_options(roi-check PRIVATE
	LINKER:-soname,libroi-check.so LINKER:--exclude-libs,ALL LINKER:-z,nodelete LINKER:-z,now)

add_library(roi-check-hooks MODULE hooks/cm_events.c hooks/release.c)
roi_source_target(roi-check-hooks)
# A sanitizer's run time calls free() before it can serve instrumented code.
target_compile_options(roi-check-hooks PRIVATE -fno-sanitize=all)
target_link_options(roi-check-hooks PRIVATE -fno-sanitize=all LINKER:-z,now)
target_link_libraries(roi-check-hooks PRIVATE found::rdma_headers ${CMAKE_DL_LIBS})

set_target_properties(roi-check roi-check-hooks PROPERTIES
	LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/roi
	INSTALL_RPATH $ORIGIN/..)
install(TARGETS roi-check roi-check-hooks LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/roi)
