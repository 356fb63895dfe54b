/* Look-ups' keys, from a client's arguments. An empty key would match everything, so it is refused. */
#pragma once

#include "framework/fabric/node.h"

roi_status query_by_gid(struct fabric_query *query, const roi_gid *gid);
roi_status query_by_name(struct fabric_query *query, const char *name);
