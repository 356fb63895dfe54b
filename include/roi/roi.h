/* libroi: RDMA over IP in user space. This header includes the whole client interface. */
#ifndef ROI_ROI_H
#define ROI_ROI_H

#include <roi/client.h>
#include <roi/connection.h>
#include <roi/cq.h>
#include <roi/ddp.h>
#include <roi/device.h>
#include <roi/fabric.h>
#include <roi/memory.h>
#include <roi/qp.h>
#include <roi/status.h>
#include <roi/types.h>
#include <roi/work.h>
#include <roi/zone.h>

#endif
