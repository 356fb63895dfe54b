if(NOT TARGET roi)
	return()
endif()

pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
file(RELATIVE_PATH libdir_from_bindir ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(roi-cli ${sources})
roi_source_target(roi-cli)
target_compile_definitions(roi-cli PRIVATE LIBDIR_FROM_BINDIR="${libdir_from_bindir}")
target_link_libraries(roi-cli PRIVATE roi roi_base PkgConfig::JANSSON)
set_target_properties(roi-cli PROPERTIES OUTPUT_NAME roi INSTALL_RPATH $ORIGIN/${libdir_from_bindir})
install(TARGETS roi-cli)
