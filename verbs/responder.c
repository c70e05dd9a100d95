//go:build linux

// The memory node's share of the data path: receiving Sends and reporting on them.
#include "bridge.h"
#if HDTX_HAS_HEADERS
#include "library.h"

int hdtx_post_receive(struct rdma_cm_id *id, uint64_t wr_id, uintptr_t address, uint32_t lkey)
{
	struct ibv_sge sge = {address, HDTX_MAX_MESSAGE, lkey};
	struct ibv_recv_wr wr = {.wr_id = wr_id, .sg_list = &sge, .num_sge = 1}, *bad;
	return ibv_post_recv(id->qp, &wr, &bad);
}

int hdtx_post_report(struct rdma_cm_id *id, uint64_t wr_id, uint32_t answered, uint8_t delivered, bool signal)
{
	struct ibv_send_wr wr = {
		.wr_id = wr_id,
		.opcode = IBV_WR_SEND_WITH_IMM,
		.send_flags = signal ? IBV_SEND_SIGNALED : 0,
		.imm_data = htonl(answered << HDTX_DELIVERED_BITS | delivered),
	}, *bad;
	return ibv_post_send(id->qp, &wr, &bad);
}

bool hdtx_next_completion(struct ibv_cq *cq, struct hdtx_completion *out)
{
	struct ibv_wc wc;
	int count = ibv_poll_cq(cq, 1, &wc);
	if (count < 0 || (count && wc.status != IBV_WC_SUCCESS))
		*out = (struct hdtx_completion){.failed = true};
	else if (count)
		*out = (struct hdtx_completion){
			.id = wc.wr_id, .length = wc.byte_len, .acknowledged = ntohl(wc.imm_data), .is_receive = wc.opcode & IBV_WC_RECV};
	return count != 0;
}
#endif
