add_executable(target main.c)
target_link_libraries(target PRIVATE roi)
