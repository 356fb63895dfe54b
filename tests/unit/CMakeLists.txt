# Each C file here is one test program, with access to the internal layers.
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source ${sources})
	get_filename_component(name ${source} NAME_WE)
	add_executable(unit-${name} ${source})
	target_link_libraries(unit-${name} PRIVATE roi_soft PkgConfig::CMOCKA)
	roi_test(unit.${name} unit-${name})
endforeach()
