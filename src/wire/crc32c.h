/* CRC32c as iSCSI and MPA use it. A running sum starts as CRC32C_START. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CRC32C_START UINT32_MAX

enum { CRC32C_SIZE = 4 };

/* `length` is below 2^31. */
uint32_t crc32c_add(uint32_t sum, const void *bytes, size_t length);

/* Write and check the field that closes a running sum. */
void crc32c_put(uint8_t *field, uint32_t sum);
bool crc32c_matches(const uint8_t *field, uint32_t sum);
