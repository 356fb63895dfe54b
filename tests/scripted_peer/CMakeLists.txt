add_executable(target target.c)
target_link_libraries(target PRIVATE roi)

add_executable(member member.c)
target_link_libraries(member PRIVATE roi)
