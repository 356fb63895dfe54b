# The preloaded library: libibverbs, the rdma_cm device under librdmacm, and the hooks on libc.
file(GLOB sources CONFIGURE_DEPENDS *.c core/*.c data_path/*.c objects/*.c cm/*.c)
file(GLOB hooks CONFIGURE_DEPENDS hooks/*.c)
file(GLOB loader CONFIGURE_DEPENDS loader/*.c rebind/*.c)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(roi-verbs MODULE ${sources} ${hooks} ${loader})
roi_source_target(roi-verbs)
target_link_libraries(roi-verbs PRIVATE roi roi_base found::rdma_headers)
string(COMPARE EQUAL "${ROI_SANITIZE}" thread thread_sanitized)
# These run before a sanitizer is ready, and the hook on dlopen must end in a tail call in every build.
set_source_files_properties(${loader} PROPERTIES
	COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fno-profile-arcs"
	COMPILE_DEFINITIONS ROI_THREAD_SANITIZED=${thread_sanitized})
# Otherwise the headers may define the very functions that the hooks do. -Wp comes last.
set_source_files_properties(${hooks} PROPERTIES COMPILE_OPTIONS -Wp,-U_FORTIFY_SOURCE,-D__NO_INLINE__)
# Its own calls must not reach a stock library that was loaded first.
target_link_options(roi-verbs PRIVATE
	LINKER:--version-script=${exports} LINKER:-soname,libroi-verbs.so LINKER:-Bsymbolic-functions
	LINKER:--exclude-libs,ALL LINKER:-z,nodelete LINKER:-z,now)
set_target_properties(roi-verbs PROPERTIES
	LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/roi
	INSTALL_RPATH $ORIGIN/..
	LINK_DEPENDS ${exports})
install(TARGETS roi-verbs LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/roi)
