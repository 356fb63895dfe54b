# rdma_cm and the files in /dev and /sys, through the stock librdmacm and libc.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(cm-suite ${sources})
target_link_libraries(cm-suite PRIVATE PkgConfig::CMOCKA rdmacm ibverbs Threads::Threads)
add_dependencies(cm-suite roi-cli roi-verbs)

roi_test_every_link(cm cm-suite PRELOAD)
# It forks after usrsctp has started its lasting thread, which ThreadSanitizer cannot follow.
if(NOT ROI_SANITIZE MATCHES thread)
	roi_test_over_sctp(cm cm-suite PRELOAD)
endif()
roi_test(cm.iwarp cm-suite PRELOAD ENVIRONMENT ROI_PROFILE=iwarp)

# pytest builds these itself, against each MPI. The target gives clang-tidy their flags.
pkg_check_modules(OMPI QUIET IMPORTED_TARGET ompi-c)
if(OMPI_FOUND)
	file(GLOB programs CONFIGURE_DEPENDS ../programs/sources/*.c)
	add_library(program-sources OBJECT EXCLUDE_FROM_ALL ${programs})
	target_sources(program-sources PRIVATE ../../bench/mpi_work.c)
	target_link_libraries(program-sources PRIVATE PkgConfig::OMPI)
endif()
