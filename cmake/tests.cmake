# Registers test programs with CTest.
#
#   roi_test(NAME target [PRELOAD] [TIMEOUT seconds] [ARGS ...] [ENVIRONMENT VARIABLE=value ...])
#   roi_test_every_link(NAME target ...)
#   roi_test_under_tls(NAME target ...)
#
# The second takes the same arguments and adds NAME.tcp, NAME.shm and NAME.shm-ring (no direct copy).
# The third adds NAME.tls.
# PRELOAD runs the program under `roi run`. Exit status 77 and cmocka's skip() are skips, unless
# CI=true is set when CMake runs; then they fail.

set(ROI_SANITIZER_ENVIRONMENT
	ASAN_OPTIONS=detect_stack_use_after_return=1:allocator_may_return_null=1
	UBSAN_OPTIONS=print_stacktrace=1
	TSAN_OPTIONS=halt_on_error=1:second_deadlock_stack=1:die_after_fork=0:allocator_may_return_null=1)

function(roi_test name target)
	cmake_parse_arguments(PARSE_ARGV 2 test PRELOAD TIMEOUT "ARGS;ENVIRONMENT")
	if(NOT test_TIMEOUT)
		set(test_TIMEOUT 120)
	endif()
	set(launcher)
	if(ROI_SANITIZE MATCHES thread)
		# ThreadSanitizer's fixed memory layout fails under newer kernels' wider randomisation.
		list(APPEND launcher setarch --addr-no-randomize)
	endif()
	list(APPEND launcher ${CMAKE_CROSSCOMPILING_EMULATOR})
	if(test_PRELOAD AND CMAKE_CROSSCOMPILING_EMULATOR)
		# `roi run` would leave qemu-user when it becomes the program.
		list(APPEND launcher -E LD_PRELOAD=$<TARGET_FILE:roi-verbs>)
	elseif(test_PRELOAD)
		list(APPEND launcher ${PROJECT_BINARY_DIR}/bin/roi run --)
	endif()
	add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:${target}> ${test_ARGS})

	# Loopback alone, so that no test depends on the host's network, or reaches it.
	set(environment ROI_INTERFACE=lo ${ROI_SANITIZER_ENVIRONMENT} ${test_ENVIRONMENT})
	set_tests_properties(${name} PROPERTIES TIMEOUT ${test_TIMEOUT} ENVIRONMENT "${environment}")
	if("$ENV{CI}" STREQUAL "true")
		set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
	else()
		set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
	endif()
endfunction()

# A self-signed certificate is its own authority. Each run makes a new one, so it cannot expire.
set(ROI_TEST_PEM ${PROJECT_BINARY_DIR}/tests/loopback.pem)
add_test(NAME certificate COMMAND openssl req -x509 -newkey ed25519 -noenc -subj /CN=loopback
	-addext subjectAltName=IP:127.0.0.1,IP:::1 -keyout ${ROI_TEST_PEM}.key -out ${ROI_TEST_PEM})
set_tests_properties(certificate PROPERTIES FIXTURES_SETUP certificate)

function(roi_test_under_tls name target)
	roi_test(${name}.tls ${target} ${ARGN} ENVIRONMENT ROI_LINK=tcp
		ROI_TLS_CA=${ROI_TEST_PEM} ROI_TLS_CERT=${ROI_TEST_PEM} ROI_TLS_KEY=${ROI_TEST_PEM}.key)
	set_tests_properties(${name}.tls PROPERTIES FIXTURES_REQUIRED certificate)
endfunction()

function(roi_test_over_sctp name target)
	roi_test(${name}.sctp ${target} ${ARGN} ENVIRONMENT ROI_LINK=sctp)
endfunction()

function(roi_test_every_link name target)
	roi_test(${name}.tcp ${target} ${ARGN} ENVIRONMENT ROI_LINK=tcp)
	roi_test(${name}.shm ${target} ${ARGN} ENVIRONMENT ROI_LINK=shm)
	roi_test(${name}.shm-ring ${target} ${ARGN} ENVIRONMENT ROI_LINK=shm ROI_DIRECT_COPY=off)
endfunction()
