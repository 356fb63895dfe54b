pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(NCURSES REQUIRED IMPORTED_TARGET ncurses)
file(RELATIVE_PATH libdir_from_bindir ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})

file(GLOB sources CONFIGURE_DEPENDS *.c */*.c)
add_executable(roi-cli ${sources})
roi_source_target(roi-cli)
target_compile_definitions(roi-cli PRIVATE LIBDIR_FROM_BINDIR="${libdir_from_bindir}")
target_link_libraries(roi-cli PRIVATE roi roi_fabric roi_base PkgConfig::JANSSON PkgConfig::NCURSES)
set_target_properties(roi-cli PROPERTIES OUTPUT_NAME roi INSTALL_RPATH $ORIGIN/${libdir_from_bindir})
install(TARGETS roi-cli)

configure_file(valgrind.supp ${PROJECT_BINARY_DIR}/lib/roi/valgrind.supp COPYONLY)
install(FILES valgrind.supp DESTINATION ${CMAKE_INSTALL_LIBDIR}/roi)
