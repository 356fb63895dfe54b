# Finds the libraries. The core needs the first few, and each of the others switches on a module.
# Each becomes a target, found::NAME.

include(CheckIncludeFile)
check_include_file(gnu/libc-version.h ROI_HAS_GLIBC)
if(NOT ROI_HAS_GLIBC)
	unset(ROI_HAS_GLIBC CACHE)
	message(FATAL_ERROR "roi needs Linux, and glibc with its headers")
endif()
find_package(Threads REQUIRED)

# Makes found::NAME if the header and libNAME are both there.
function(roi_find name header)
	find_path(ROI_${name}_INCLUDE ${header})
	find_library(ROI_${name}_LIBRARY ${name})
	mark_as_advanced(ROI_${name}_INCLUDE ROI_${name}_LIBRARY)
	if(ROI_${name}_INCLUDE AND ROI_${name}_LIBRARY)
		add_library(found::${name} INTERFACE IMPORTED)
		target_include_directories(found::${name} INTERFACE ${ROI_${name}_INCLUDE})
		target_link_libraries(found::${name} INTERFACE ${ROI_${name}_LIBRARY})
	endif()
endfunction()

function(roi_leave_out what library)
	if(ROI_ALL_MODULES OR ROI_TESTS)
		message(SEND_ERROR "${what} needs ${library}, which was not found")
	else()
		message(NOTICE "Building without ${what}, which needs ${library}")
	endif()
endfunction()

roi_find(isal isa-l/crc.h)
roi_find(jansson jansson.h)
foreach(name isal jansson)
	if(NOT TARGET found::${name})
		message(SEND_ERROR "roi needs lib${name} and its headers, which were not found")
	endif()
endforeach()

# roi takes only rdma-core's headers. The program brings the libraries.
foreach(header infiniband/verbs.h rdma/rdma_cma.h)
	get_filename_component(name ${header} NAME_WE)
	find_path(ROI_${name}_INCLUDE ${header})
	if(NOT ROI_${name}_INCLUDE)
		message(SEND_ERROR "roi needs rdma-core's ${header}, which was not found")
	endif()
endforeach()
add_library(found::rdma_headers INTERFACE IMPORTED)
target_include_directories(found::rdma_headers INTERFACE ${ROI_verbs_INCLUDE} ${ROI_rdma_cma_INCLUDE})

roi_find(curl curl/curl.h)
roi_find(dw elfutils/libdwfl.h)
roi_find(inih ini.h)
roi_find(usrsctp usrsctp.h)
roi_find(ncurses curses.h)
# Some systems keep this part of ncurses apart.
roi_find(tinfo curses.h)
