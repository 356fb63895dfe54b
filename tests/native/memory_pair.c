#include "memory_pair.h"

struct pair pair;

roi_wc_status to_b(roi_opcode opcode, const roi_sge *sge, uint32_t count)
{
	return perform(&pair.a, (roi_send){.opcode = opcode,
					   .sge = sge,
					   .sge_count = count,
					   .remote_key = roi_mr_remote_key(pair.b.mr),
					   .remote_address = (uintptr_t)pair.b.buffer});
}

roi_wc_status write_from_a(uint64_t address, uint32_t key, uint32_t length)
{
	return transfer(&pair.a, ROI_OP_WRITE, end_sge(&pair.a, 0, length), address, key);
}

void connect_pair(void)
{
	pair_open(&pair, ROI_QP_RC);
	fill(pair.a.buffer, BUFFER_SIZE, 7);
}

void reconnect_pair(void)
{
	pair_close(&pair);
	connect_pair();
}

roi_wc_status fast_register(roi_mr *mr, roi_area *area, uint8_t key_tag)
{
	return perform(&pair.b, (roi_send){.opcode = ROI_OP_FAST_REGISTER,
					   .fast_register = {mr, area, 0x1000, ALL_RIGHTS, key_tag}});
}
