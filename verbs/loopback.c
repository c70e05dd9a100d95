//go:build linux

// Queue pairs whose receives patch chains, and those through which a node reaches its own memory.
#include "chains.h"
#if HDTX_HAS_HEADERS
#include "library.h"

int hdtx_find_path(struct ibv_context *context, int ports, const uint8_t *gid, struct hdtx_path *path)
{
	for (int port = 1; port <= ports; port++) {
		struct ibv_port_attr attr = {0};
		if (hdtx_lib.ibv_query_port(context, port, (void *)&attr) || attr.state != IBV_PORT_ACTIVE)
			continue;
		*path = (struct hdtx_path){
			.port = port, .mtu = attr.active_mtu, .lid = attr.lid, .ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET};
		if (!path->ethernet)
			return 0;
		// An address is listed for RoCE v1 and then for v2.
		for (int index = attr.gid_tbl_len > UINT8_MAX ? UINT8_MAX : attr.gid_tbl_len - 1; index >= 0; index--)
			if (hdtx_query_gid(context, port, index, path->gid) && !memcmp(path->gid, gid, sizeof path->gid)) {
				path->gid_index = index;
				return 0;
			}
	}
	return EADDRNOTAVAIL;
}

static struct ibv_qp_init_attr patched_qp(struct ibv_cq *send_cq, uint32_t sends, struct ibv_cq *receive_cq, uint32_t receives)
{
	return (struct ibv_qp_init_attr){
		.send_cq = send_cq, .recv_cq = receive_cq, .qp_type = IBV_QPT_RC,
		.cap = {.max_send_wr = sends, .max_recv_wr = receives, .max_send_sge = 1, .max_recv_sge = 2},
	};
}

static int connect_to_itself(struct ibv_qp *qp, struct hdtx_path path)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = path.port, .path_mtu = path.mtu, .dest_qp_num = qp->qp_num,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
		.ah_attr = {.port_num = path.port, .dlid = path.lid, .is_global = path.ethernet,
			    .grh = {.sgid_index = path.gid_index, .hop_limit = 1}},
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1, .min_rnr_timer = 12, .timeout = 16, .retry_cnt = 6, .rnr_retry = 6,
	};
	memcpy(attr.ah_attr.grh.dgid.raw, path.gid, sizeof path.gid);
	int error = hdtx_lib.ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	attr.qp_state = IBV_QPS_RTR;
	if (!error)
		error = hdtx_lib.ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
						IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	attr.qp_state = IBV_QPS_RTS;
	if (!error)
		error = hdtx_lib.ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
						IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
	return error;
}

int hdtx_create_loopback(struct ibv_pd *pd, struct hdtx_path path, struct ibv_cq *send_cq, uint32_t sends,
			 struct ibv_cq *receive_cq, uint32_t receives, struct ibv_qp **out)
{
	struct ibv_qp_init_attr attr = patched_qp(send_cq, sends, receive_cq, receives);
	struct ibv_qp *qp = hdtx_lib.ibv_create_qp(pd, &attr);
	int error = qp ? connect_to_itself(qp, path) : error_if(true);
	if (!error)
		*out = qp;
	else if (qp)
		hdtx_destroy_qp(qp);
	return error;
}

int hdtx_create_patched_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_cq *send_cq, uint32_t sends,
			   struct ibv_cq *receive_cq, uint32_t receives, struct ibv_qp **qp)
{
	struct ibv_qp_init_attr attr = patched_qp(send_cq, sends, receive_cq, receives);
	int error = error_if(hdtx_lib.rdma_create_qp(id, pd, &attr));
	*qp = id->qp;
	return error;
}

int hdtx_fail_qp(struct ibv_qp *qp) { return hdtx_lib.ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE); }

void hdtx_destroy_qp(struct ibv_qp *qp) { hdtx_lib.ibv_destroy_qp(qp); }

static struct ibv_sge sge_of(struct hdtx_segment s) { return (struct ibv_sge){s.address, s.length, s.key}; }

int hdtx_post_one(struct ibv_qp *qp, enum hdtx_op op, struct hdtx_segment local, struct hdtx_segment remote, uint64_t addend)
{
	struct ibv_sge sge = sge_of(local);
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, *bad;
	if (op == HDTX_WRITE) {
		wr.opcode = IBV_WR_RDMA_WRITE;
		wr.send_flags = 0;
		wr.wr.rdma.remote_addr = remote.address;
		wr.wr.rdma.rkey = remote.key;
	} else if (op == HDTX_FETCH_ADD) {
		wr.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
		wr.wr.atomic.remote_addr = remote.address;
		wr.wr.atomic.rkey = remote.key;
		wr.wr.atomic.compare_add = addend;
	}
	return ibv_post_send(qp, &wr, &bad);
}

int hdtx_post_scatter(struct ibv_qp *qp, struct hdtx_segment first, struct hdtx_segment second)
{
	struct ibv_sge list[] = {sge_of(first), sge_of(second)};
	struct ibv_recv_wr wr = {.sg_list = list, .num_sge = 2}, *bad;
	return ibv_post_recv(qp, &wr, &bad);
}
#endif
