# The programs that `make bench` runs. They are also built with the tests.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
pkg_check_modules(RDMA_CORE REQUIRED IMPORTED_TARGET libibverbs librdmacm)

add_executable(floor floor.c)
target_link_libraries(floor PRIVATE Threads::Threads)

foreach(program scale soak)
	add_executable(${program} ${program}.c twin.c)
	target_link_libraries(${program} PRIVATE PkgConfig::RDMA_CORE)
endforeach()

add_executable(crowd crowd.c)
target_link_libraries(crowd PRIVATE roi_fabric)

if(NOT ROI_TESTS)
	set_target_properties(crowd floor scale soak PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
