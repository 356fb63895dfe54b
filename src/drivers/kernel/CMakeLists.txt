# It links to neither libibverbs nor librdmacm: stock.c loads them.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(roi-driver-kernel MODULE ${sources})
roi_source_target(roi-driver-kernel)
target_link_libraries(roi-driver-kernel PRIVATE roi roi_base found::rdma_headers)
set_target_properties(roi-driver-kernel PROPERTIES
	LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/roi INSTALL_RPATH $ORIGIN/..)
install(TARGETS roi-driver-kernel LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/roi)
