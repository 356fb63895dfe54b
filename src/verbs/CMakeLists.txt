# The preloaded library: libibverbs, the rdma_cm device under librdmacm, and the hooks on libc.
file(GLOB sources CONFIGURE_DEPENDS *.c cm/*.c)
file(GLOB hooks CONFIGURE_DEPENDS hooks/*.c)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(roi-verbs MODULE ${sources} ${hooks})
roi_source_target(roi-verbs)
target_link_libraries(roi-verbs PRIVATE roi roi_base)
# The hook on dlopen must end in a tail call, in every kind of build.
set_source_files_properties(loader.c PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fno-profile-arcs")
# _FORTIFY_SOURCE has the headers define the very functions that the hooks do. -Wp comes last.
set_source_files_properties(${hooks} PROPERTIES COMPILE_OPTIONS -Wp,-U_FORTIFY_SOURCE)
# Its own calls must not reach a stock library that was loaded first.
target_link_options(roi-verbs PRIVATE
	LINKER:--version-script=${exports} LINKER:-soname,libroi-verbs.so LINKER:-Bsymbolic-functions
	LINKER:--exclude-libs,ALL LINKER:-z,nodelete LINKER:-z,now)
set_target_properties(roi-verbs PROPERTIES
	LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/roi
	INSTALL_RPATH $ORIGIN/..
	LINK_DEPENDS ${exports})
install(TARGETS roi-verbs LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/roi)
