# Fuzz targets. Every build replays their corpus as a test. To search for new inputs:
#
#   CC=clang cmake -B build/fuzz -DROI_TESTS=ON -DROI_FUZZ=ON -DROI_SANITIZE=address,undefined
#   cmake --build build/fuzz --target fuzz-link
#   build/fuzz/tests/fuzz-link -max_total_time=1200 "$(mktemp -d)" tests/fuzz/corpus/link
#
# Give fuzz-connection and fuzz-lane -detect_leaks=0: their threads free memory after an input has ended,
# which would start a slow search for leaks each time. Leaks are still reported at exit.
option(ROI_FUZZ "Build the fuzz targets with libFuzzer; needs clang" OFF)

if(ROI_FUZZ)
	if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang" OR NOT ROI_SANITIZE)
		message(FATAL_ERROR "ROI_FUZZ needs CC=clang and ROI_SANITIZE, such as address,undefined")
	endif()
	foreach(layer roi_directory roi_wire roi_stream roi_link roi_soft)
		target_compile_options(${layer} PRIVATE -fsanitize=fuzzer-no-link)
	endforeach()
endif()

function(roi_fuzz_target name)
	add_executable(fuzz-${name} ${name}.c)
	target_link_libraries(fuzz-${name} PRIVATE ${ARGN})
	if(ROI_FUZZ)
		target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
	else()
		target_sources(fuzz-${name} PRIVATE replay.c)
	endif()
	file(GLOB corpus CONFIGURE_DEPENDS corpus/${name}/*)
	roi_test(fuzz.${name} fuzz-${name} ARGS ${corpus})
endfunction()

roi_fuzz_target(parsers roi_link)
roi_fuzz_target(link roi_link)
roi_fuzz_target(connection roi)
roi_fuzz_target(lane roi roi_wire)
roi_fuzz_target(manager roi_directory)
