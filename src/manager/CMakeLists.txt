if(NOT TARGET found::curl OR NOT TARGET found::inih)
	roi_leave_out("the manager" "libcurl and inih")
	return()
endif()

# The part that does no input or output.
add_library(roi_directory STATIC
	controllers.c directory.c groups.c index.c nodes.c policy.c policy_parse.c services.c)
roi_source_target(roi_directory)
target_link_libraries(roi_directory PUBLIC roi_wire roi_base found::inih)

add_library(roi-manager MODULE cluster.c etcd.c manager.c policy_file.c server.c)
roi_source_target(roi-manager)
target_link_libraries(roi-manager PRIVATE roi_directory roi_fabric found::curl found::jansson resolv)
set_target_properties(roi-manager PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/roi)
install(TARGETS roi-manager DESTINATION ${CMAKE_INSTALL_LIBDIR}/roi)
