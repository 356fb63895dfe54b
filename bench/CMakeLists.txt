# The programs that `make bench` runs. They are also built with the tests.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
pkg_check_modules(RDMA_CORE REQUIRED IMPORTED_TARGET libibverbs librdmacm)

add_executable(floor floor.c)
target_link_libraries(floor PRIVATE Threads::Threads)

pkg_check_modules(SSL IMPORTED_TARGET openssl)
if(SSL_FOUND)
	add_executable(bare_tls EXCLUDE_FROM_ALL bare_tls.c)
	target_link_libraries(bare_tls PRIVATE PkgConfig::SSL)
	add_dependencies(floor bare_tls) # so that `make bench` builds it where it can
endif()

pkg_check_modules(USRSCTP REQUIRED IMPORTED_TARGET usrsctp)
add_executable(bare_sctp EXCLUDE_FROM_ALL bare_sctp.c)
target_link_libraries(bare_sctp PRIVATE PkgConfig::USRSCTP PkgConfig::ISAL)
add_dependencies(floor bare_sctp)

foreach(program scale soak)
	add_executable(${program} ${program}.c pair.c)
	target_link_libraries(${program} PRIVATE PkgConfig::RDMA_CORE)
endforeach()

add_executable(manager_load manager_load.c)
target_link_libraries(manager_load PRIVATE roi_fabric)

add_executable(mixed mixed.c)
target_link_libraries(mixed PRIVATE roi)

if(NOT ROI_TESTS)
	set_target_properties(manager_load floor mixed scale soak PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
