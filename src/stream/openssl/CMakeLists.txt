# The TLS module. OpenSSL is linked in and hidden, so that it shares no symbol, error queue,
# configuration or exit handler with a copy that the program brings.
set(OPENSSL_USE_STATIC_LIBS ON)
find_package(OpenSSL 3.0 QUIET)
if(NOT OpenSSL_FOUND OR NOT OPENSSL_SSL_LIBRARY MATCHES "\\.a$")
	roi_leave_out(TLS "OpenSSL 3's static libraries")
	return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(roi-tls MODULE ${sources})
roi_source_target(roi-tls)
target_link_libraries(roi-tls PRIVATE OpenSSL::SSL Threads::Threads)
target_link_options(roi-tls PRIVATE
	LINKER:--version-script=${exports} LINKER:--gc-sections LINKER:-z,nodelete LINKER:-z,now)
set_target_properties(roi-tls PROPERTIES
	LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/roi LINK_DEPENDS ${exports})
install(TARGETS roi-tls LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/roi)
