# The program that tests/programs/test_top.py looks at.
pkg_check_modules(STOCK_VERBS REQUIRED IMPORTED_TARGET libibverbs)
add_executable(hung hung.c)
target_link_libraries(hung PRIVATE PkgConfig::STOCK_VERBS)
