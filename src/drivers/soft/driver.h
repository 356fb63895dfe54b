/* The software device, which the framework starts by itself. */
#ifndef ROI_SOFT_DRIVER_H
#define ROI_SOFT_DRIVER_H

#include <roi/driver.h>

extern const roi_driver soft_driver;

#endif
