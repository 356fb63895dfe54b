add_library(two-stacks MODULE two_stacks.c)
roi_source_target(two-stacks)
target_link_libraries(two-stacks PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(two-stacks PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
