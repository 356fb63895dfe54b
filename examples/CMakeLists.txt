cmake_minimum_required(VERSION 3.20)
project(roi-examples C)

if(NOT TARGET roi::roi)
	find_package(roi REQUIRED)
endif()

foreach(example first_write epoll_server block_server ddp_protocol)
	add_executable(${example} ${example}.c)
	target_link_libraries(${example} PRIVATE roi::roi)
endforeach()
