/* Region handles that can be taken with no allocation, system call or lock. */
#pragma once

#include <roi/status.h>

/* Makes sure that a block's worth is spare. */
roi_status key_pool_stock(roi_device *device);
void key_pool_free(roi_device *device);

/* A zeroed handle, or NULL if the pool is empty. */
roi_mr *key_pool_take(roi_device *device);
void key_pool_return(roi_mr *mr);
