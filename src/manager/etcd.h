/* Calls to etcd's v3 JSON gateway. They block. Failures leave a message (base/error.h). */
#pragma once

#include <jansson.h>
#include <roi/status.h>

struct etcd;

/* `urls` has commas between. */
roi_status etcd_open(const char *urls, struct etcd **etcd);
void etcd_close(struct etcd *etcd);

/* Tries each endpoint once, starting with the last that answered. It takes over `request`, which is
 * NULL if building it failed. Returns the answer, or NULL. */
json_t *etcd_call(struct etcd *etcd, const char *method, json_t *request);

/* The gateway writes bytes in base64, and 64-bit numbers as strings. It leaves out zeros. */
json_t *etcd_bytes(const char *bytes, size_t length);
json_t *etcd_text(const char *text);
json_t *etcd_number(int64_t number);
int64_t etcd_number_at(const json_t *object, const char *key);

/* The caller frees it. NULL if it is malformed. */
char *etcd_bytes_at(const json_t *object, const char *key, size_t *length);
