# Build options, compiler flags, and the helper that declares a layer.

option(ROI_TESTS "Build the tests" OFF)
option(ROI_ASSERT "Check invariants and locking, at a cost in speed" ${ROI_TESTS})
option(ROI_ALL_MODULES "Fail if a module's library is missing, and do not leave the module out" OFF)
option(ROI_WERROR "Treat warnings as errors" OFF)
option(ROI_LTO "Optimise across layers at link time, if the compiler can" OFF)
set(ROI_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
	set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()

# Not vectorised: that joins narrow stores into wide loads, which stall on the data path.
string(REPLACE -O2 "-O3 -fno-tree-slp-vectorize" CMAKE_C_FLAGS_RELWITHDEBINFO "${CMAKE_C_FLAGS_RELWITHDEBINFO}")
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The build tree has the shape of an install, so that the command works in place.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_compile_definitions(_GNU_SOURCE ROI_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -fno-semantic-interposition -fno-plt)
if(ROI_ASSERT)
	string(REPLACE -DNDEBUG "" CMAKE_C_FLAGS_RELWITHDEBINFO "${CMAKE_C_FLAGS_RELWITHDEBINFO}")
endif()
if(ROI_WERROR)
	add_compile_options(-Werror)
endif()
if(ROI_SANITIZE)
	add_compile_options(-fsanitize=${ROI_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
	add_link_options(-fsanitize=${ROI_SANITIZE})
endif()
if(ROI_LTO)
	include(CheckIPOSupported)
	if(NOT DEFINED ROI_LTO_WORKS)
		check_ipo_supported(RESULT works)
		set(ROI_LTO_WORKS ${works} CACHE INTERNAL "")
	endif()
	set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ${ROI_LTO_WORKS})
endif()

# Gives a target the include paths and warnings of the product's source.
function(roi_source_target target)
	target_include_directories(${target} PUBLIC
		$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
	target_compile_options(${target} PRIVATE -Wconversion)
endfunction()

# Gives a library its own copies of libc's I/O calls.
function(roi_direct_calls target)
	set(source ${PROJECT_SOURCE_DIR}/src/base/direct/syscalls.c)
	target_sources(${target} PRIVATE ${source})
	set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS -fno-lto)
	if(ROI_SANITIZE)
		set_source_files_properties(${source} PROPERTIES COMPILE_DEFINITIONS ROI_SANITIZED)
	endif()
endfunction()

# A static library of the C files in a list of directories, over the layers and libraries that follow.
function(roi_layer target directories)
	list(TRANSFORM directories APPEND /*.c)
	file(GLOB sources CONFIGURE_DEPENDS ${directories})
	add_library(${target} STATIC ${sources})
	roi_source_target(${target})
	target_link_libraries(${target} PUBLIC ${ARGN})
endfunction()
