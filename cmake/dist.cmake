# A toolchain file for `make dist`. scripts/dist-tools fills the directory tools/ beside the build's.

get_filename_component(ROI_TOOLS ${CMAKE_BINARY_DIR}/../tools ABSOLUTE CACHE)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ROI_TOOLS)
if(NOT CMAKE_C_COMPILER)
	set(CMAKE_C_COMPILER ${ROI_TOOLS}/conda/bin/${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu-gcc)
endif()
set(CMAKE_C_STANDARD_INCLUDE_DIRECTORIES ${ROI_TOOLS}/static/include)
set(CMAKE_FIND_ROOT_PATH ${ROI_TOOLS}/static)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
foreach(kind INCLUDE LIBRARY PACKAGE)
	set(CMAKE_FIND_ROOT_PATH_MODE_${kind} ONLY)
endforeach()

# What the archives call in turn. A binary takes from these only what it uses, and exports none of it.
set(CMAKE_C_STANDARD_LIBRARIES
	"-L${ROI_TOOLS}/static/lib -lelf -lz -llzma -lbz2 -lzstd -lssl -lcrypto -ldl -lrt -pthread")
set(CMAKE_C_FLAGS_INIT "-fstack-protector-strong -fstack-clash-protection")
foreach(kind EXE SHARED MODULE)
	set(CMAKE_${kind}_LINKER_FLAGS_INIT
		"-Wl,--exclude-libs,ALL,--gc-sections,--as-needed,--build-id,-z,defs,-z,relro,-z,now,-z,noexecstack")
endforeach()
