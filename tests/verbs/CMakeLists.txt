# Ordinary verbs programs. They link to the stock libibverbs, and run under `roi run`.
pkg_check_modules(STOCK_VERBS REQUIRED IMPORTED_TARGET libibverbs)

file(GLOB fixture_sources CONFIGURE_DEPENDS fixture/*.c)
add_library(verbs-fixture OBJECT ${fixture_sources})
target_link_libraries(verbs-fixture PUBLIC PkgConfig::STOCK_VERBS PkgConfig::CMOCKA Threads::Threads)
add_custom_target(verbs-suite)

function(verbs_program name)
	add_executable(verbs-${name} ${ARGN})
	target_link_libraries(verbs-${name} PRIVATE verbs-fixture)
	add_dependencies(verbs-suite verbs-${name})
endfunction()

# `register` is a roi_test function. The sanitizers, which are slow, get only IPv4.
function(on_both_ip_versions register topic)
	cmake_language(CALL ${register} verbs-${topic} verbs-${topic} PRELOAD ${ARGN}
		ENVIRONMENT ${settings_${topic}})
	if(NOT ROI_SANITIZE)
		cmake_language(CALL ${register} verbs-${topic}.ipv6 verbs-${topic} PRELOAD ${ARGN}
			ENVIRONMENT ${settings_${topic}} SUITE_ADDRESS=::1)
	endif()
endfunction()

# Short, so that the tests which wait for it are.
set(settings_processes ROI_PEER_TIMEOUT_MS=1000)
# usrsctp stops with its process, which then looks like a dead host.
set(not_over_sctp_processes !stopped_peer_is_not_dead)
# It looks at TCP's sockets or at the ring in shared memory.
set(not_over_sctp_bursts !posts_travel_together)

foreach(topic atomics bursts completion_queues connecting errors flushes limits not_ready ordering processes regions
		shared_queues states transfer unreliable windows)
	verbs_program(${topic} ${topic}.c)
	roi_test_every_link(verbs-${topic} verbs-${topic} PRELOAD ENVIRONMENT ${settings_${topic}})
	on_both_ip_versions(roi_test_under_tls ${topic})
	# These fork after usrsctp has started its lasting thread, which ThreadSanitizer cannot follow.
	if(ROI_SANITIZE MATCHES thread AND topic MATCHES "not_ready|processes|regions|shared_queues|unreliable")
		continue()
	endif()
	on_both_ip_versions(roi_test_over_sctp ${topic} ARGS ${not_over_sctp_${topic}})
endforeach()
roi_test(verbs-transfer.crc verbs-transfer PRELOAD ENVIRONMENT ROI_LINK=tcp ROI_CRC=on)
roi_test(verbs-errors.crc verbs-errors PRELOAD ENVIRONMENT ROI_LINK=tcp ROI_CRC=on)
roi_test(verbs-last_byte.crc verbs-processes PRELOAD ARGS last_byte* ENVIRONMENT ROI_LINK=tcp ROI_CRC=on)

verbs_program(waiting waiting.c)
roi_test_every_link(verbs-waiting verbs-waiting PRELOAD)
roi_test_under_tls(verbs-waiting verbs-waiting PRELOAD)

verbs_program(descriptors descriptors.c)
verbs_program(leaving leaving.c)
roi_test_every_link(verbs-leaving verbs-leaving PRELOAD)
roi_test_under_tls(verbs-leaving verbs-leaving PRELOAD)
# ThreadSanitizer takes the closing of another thread's descriptor for a race before roi sees the call.
if(NOT ROI_SANITIZE MATCHES thread)
	roi_test_every_link(verbs-descriptors verbs-descriptors PRELOAD)
	roi_test_under_tls(verbs-descriptors verbs-descriptors PRELOAD)
	roi_test_over_sctp(verbs-descriptors verbs-descriptors PRELOAD)
	roi_test_over_sctp(verbs-leaving verbs-leaving PRELOAD)
endif()

# On a fibre. The sanitizers' frames are larger, and they do not follow a change of stack.
if(NOT ROI_SANITIZE)
	foreach(topic errors ordering transfer unreliable)
		set(on_fibre verbs-${topic}.fibre verbs-${topic} PRELOAD ENVIRONMENT SUITE_STACK=6144
			SUITE_STACK_INSIDE=1)
		roi_test_every_link(${on_fibre})
		roi_test_under_tls(${on_fibre})
		roi_test_over_sctp(${on_fibre})
		roi_test(${on_fibre} ROI_LINK=tcp ROI_CRC=on ROI_FAILOVER=on)
	endforeach()
	set(on_fibre verbs-errors.fibre-apart verbs-errors PRELOAD ENVIRONMENT SUITE_STACK=6144)
	roi_test_every_link(${on_fibre})
	roi_test_under_tls(${on_fibre})
endif()

foreach(topic lost_memory memory_races)
	verbs_program(${topic} ${topic}.c used_memory.c)
	roi_test_every_link(verbs-${topic} verbs-${topic} PRELOAD)
	roi_test_under_tls(verbs-${topic} verbs-${topic} PRELOAD)
	# They fork after usrsctp has started its thread.
	if(NOT ROI_SANITIZE MATCHES thread)
		roi_test_over_sctp(verbs-${topic} verbs-${topic} PRELOAD)
	endif()
endforeach()
add_library(verbs-plugin MODULE plugin.c)
add_dependencies(verbs-lost_memory verbs-plugin)
set_target_properties(verbs-plugin PROPERTIES
	PREFIX "" OUTPUT_NAME verbs-lost_memory-plugin LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

verbs_program(bare_calls bare_calls.c)
roi_test_every_link(verbs-bare_calls verbs-bare_calls PRELOAD)

# These race with the device on purpose.
if(NOT ROI_SANITIZE MATCHES thread)
	verbs_program(live_memory live_memory.c)
	roi_test_every_link(verbs-live_memory verbs-live_memory PRELOAD)
	roi_test(verbs-live_memory.crc verbs-live_memory PRELOAD ENVIRONMENT ROI_LINK=tcp ROI_CRC=on)
	roi_test_under_tls(verbs-live_memory verbs-live_memory PRELOAD)
endif()

verbs_program(connect_timeout connect_timeout.c)
set(short_timeout PRELOAD ENVIRONMENT ROI_CONNECT_TIMEOUT_MS=1500)
roi_test_every_link(verbs-connect_timeout verbs-connect_timeout ${short_timeout})
roi_test_under_tls(verbs-connect_timeout verbs-connect_timeout ${short_timeout})
roi_test_over_sctp(verbs-connect_timeout verbs-connect_timeout ${short_timeout})

verbs_program(idle idle.c)
roi_test_every_link(verbs-idle verbs-idle PRELOAD ENVIRONMENT ROI_PEER_TIMEOUT_MS=50)

verbs_program(guest guest.c)
set_target_properties(verbs-guest PROPERTIES ENABLE_EXPORTS ON)
roi_test_every_link(verbs-guest verbs-guest PRELOAD)
roi_test_over_sctp(verbs-guest verbs-guest PRELOAD ARGS threads_*)
roi_test_under_tls(verbs-guest verbs-guest PRELOAD ARGS signal_finds_*)

verbs_program(slow_reader slow_reader.c)
roi_test(verbs-slow_reader verbs-slow_reader PRELOAD ENVIRONMENT ROI_LINK=tcp)

verbs_program(migration migration.c)
roi_test(verbs-migration verbs-migration PRELOAD ENVIRONMENT ROI_LINK=tcp)
foreach(topic errors not_ready transfer unreliable)
	roi_test(verbs-${topic}.failover verbs-${topic} PRELOAD ENVIRONMENT ROI_LINK=tcp ROI_FAILOVER=on)
endforeach()

verbs_program(random random/harm.c random/main.c random/model.c)
roi_test_every_link(verbs-random verbs-random PRELOAD)
roi_test(verbs-random.crc verbs-random PRELOAD ENVIRONMENT ROI_LINK=tcp ROI_CRC=on)
on_both_ip_versions(roi_test_under_tls random)
on_both_ip_versions(roi_test_over_sctp random)

verbs_program(largest largest.c)
verbs_program(counts counts.c)
if(NOT ROI_SANITIZE)
	roi_test(verbs-counts verbs-counts PRELOAD)
	roi_test_every_link(verbs-largest verbs-largest PRELOAD)
endif()

# Run by tests/programs/test_verbs_network.py.
verbs_program(network network.c)

verbs_program(contexts contexts.c)
target_link_libraries(verbs-contexts PRIVATE ${CMAKE_DL_LIBS})
roi_test_every_link(verbs-contexts verbs-contexts PRELOAD)
