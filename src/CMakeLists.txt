roi_layer(roi_base "base;base/guest" Threads::Threads ${CMAKE_DL_LIBS})
# See call_handler in base/guest/intercept.h.
set_source_files_properties(base/guest/intercept.c base/guest/ranges.c base/guest/reach.c
	drivers/soft/memory/mappings.c drivers/soft/memory/watch.c drivers/soft/memory/watched.c
	PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
# valgrind runs a function of it with no thread-local storage, which is where the canary is.
set_property(SOURCE base/valgrind.c APPEND PROPERTY COMPILE_OPTIONS -fno-stack-protector)
roi_layer(roi_wire wire found::isal)
roi_layer(roi_stream stream roi_wire roi_base)
roi_layer(roi_fabric fabric roi_stream roi_wire)
roi_layer(roi_link "link;link/capture;link/shm;link/mpa;link/choose" roi_stream roi_wire)
roi_layer(roi_soft "drivers/soft;drivers/soft/*" roi_link)

foreach(part link/sctp stream/openssl framework check verbs manager cli drivers/kernel)
	add_subdirectory(${part})
endforeach()
