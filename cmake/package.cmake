# The manual, man pages and completion, and the .deb that `make package` makes of the install.

install(DIRECTORY docs TYPE DOC)
install(DIRECTORY examples TYPE DOC FILES_MATCHING PATTERN *.c)
install(FILES README.md CHANGELOG.md TYPE DOC OPTIONAL)
install(FILES packaging/completion.bash RENAME roi
	DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)

# Making the pages runs the command.
if(NOT CMAKE_CROSSCOMPILING AND NOT ROI_SANITIZE)
	set(generator ${PROJECT_SOURCE_DIR}/packaging/man-pages)
	add_custom_command(OUTPUT man1/roi.1 DEPENDS roi-cli ${generator}
		COMMAND ${generator} $<TARGET_FILE:roi-cli> man1 VERBATIM)
	add_custom_target(man-pages ALL DEPENDS man1/roi.1)
	install(DIRECTORY ${PROJECT_BINARY_DIR}/man1 TYPE MAN OPTIONAL)
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The roi maintainers <maintainers@users.noreply.roi.example>"
	CACHE STRING "The package's Maintainer field")
set(CPACK_PACKAGE_DESCRIPTION
	"roi gives unmodified libibverbs and librdmacm programs an RDMA device, with no
RDMA hardware, kernel module, root or daemon. This package holds the command,
the native library with its headers, and the plug-ins.")
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
	OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
# These two are loaded at run time, so dpkg-shlibdeps does not see them.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libibverbs1, librdmacm1")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ibverbs-utils, rdmacm-utils")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "bash-completion, perftest")
include(CPack)
