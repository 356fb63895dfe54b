# Tests of libroi through its public headers. They use the default device, so ROI_DRIVERS and
# ROI_DEVICE run them on another driver, where they skip what it does not report.

add_library(native-support STATIC support.c memory_pair.c)
target_link_libraries(native-support PUBLIC roi PkgConfig::CMOCKA Threads::Threads)

foreach(name clients drivers connections queues vectors memory areas user_bufs keys datagrams ddp zones
	     process)
	add_executable(native_${name} ${name}.c)
	target_link_libraries(native_${name} PRIVATE native-support)
endforeach()

roi_test(native.clients native_clients)
roi_test(native.drivers native_drivers)
roi_test(native.keys native_keys)
foreach(name connections queues vectors memory areas user_bufs datagrams)
	roi_test_every_link(native.${name} native_${name})
	roi_test_over_sctp(native.${name} native_${name})
endforeach()
roi_test_under_tls(native.connections native_connections)
roi_test_under_tls(native.datagrams native_datagrams)
# ThreadSanitizer has a thread of its own, and takes the closing of another's descriptor for a race.
if(NOT ROI_SANITIZE MATCHES thread)
	roi_test_every_link(native.process native_process)
endif()
# Bare DDP runs on TCP alone, which `auto` must choose even within a host.
roi_test(native.ddp native_ddp)
roi_test_over_sctp(native.ddp native_ddp)
roi_test(native.zones native_zones)
roi_test_over_sctp(native.zones native_zones)

add_library(fabric-lab STATIC fabric_lab.c)
target_link_libraries(fabric-lab PUBLIC native-support)
target_compile_definitions(fabric-lab PRIVATE ROI_COMMAND="${PROJECT_BINARY_DIR}/bin/roi")
foreach(name fabric policy devices)
	add_executable(native_${name} ${name}.c)
	target_link_libraries(native_${name} PRIVATE fabric-lab)
	add_dependencies(native_${name} roi-cli roi-manager)
	# Between the two namespaces `auto` is TCP, and within one it is shared memory.
	roi_test(native.${name} native_${name})
endforeach()

add_executable(native_manager_limits manager_limits.c)
target_link_libraries(native_manager_limits PRIVATE roi_directory PkgConfig::CMOCKA)
roi_test(native.manager_limits native_manager_limits)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
add_subdirectory(${PROJECT_SOURCE_DIR}/examples ${PROJECT_BINARY_DIR}/examples)
