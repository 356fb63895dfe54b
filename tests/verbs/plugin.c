/* A library whose own memory a test registers. */
__attribute__((visibility("default"))) char buffer[1 << 20];
