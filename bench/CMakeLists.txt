# The programs that `make bench` runs. mpi_work.c is compiled there, once for each MPI.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)

add_executable(floor floor.c)
target_link_libraries(floor PRIVATE Threads::Threads)

find_package(OpenSSL QUIET)
if(OpenSSL_FOUND)
	add_executable(bare_tls EXCLUDE_FROM_ALL bare_tls.c)
	target_link_libraries(bare_tls PRIVATE OpenSSL::SSL)
	add_dependencies(floor bare_tls) # so that `make bench` builds it where it can
endif()

if(TARGET found::usrsctp)
	add_executable(bare_sctp EXCLUDE_FROM_ALL bare_sctp.c)
	target_link_libraries(bare_sctp PRIVATE found::usrsctp found::isal)
	add_dependencies(floor bare_sctp)
endif()

foreach(program scale setup soak traffic)
	add_executable(${program} ${program}.c pair.c)
	target_link_libraries(${program} PRIVATE found::rdma_headers rdmacm ibverbs Threads::Threads)
endforeach()

add_executable(manager_load manager_load.c)
target_link_libraries(manager_load PRIVATE roi_fabric)

add_executable(mixed mixed.c)
target_link_libraries(mixed PRIVATE roi)

add_custom_target(bench_programs DEPENDS floor manager_load mixed scale setup traffic)
if(NOT ROI_TESTS)
	set_target_properties(manager_load floor mixed scale setup soak traffic
		PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
