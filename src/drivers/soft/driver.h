/* The software device, which the framework starts by itself. */
#ifndef ROI_SOFT_DRIVER_H
#define ROI_SOFT_DRIVER_H

#include <roi/driver.h>

extern const roi_driver soft_driver;

/* What the framework gives this driver beyond roi/driver.h: the event loop of a completion vector,
 * started if need be. NULL leaves a message. */
struct roi_loop *vector_loop(uint32_t handler_id);

#endif
