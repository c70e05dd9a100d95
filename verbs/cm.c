//go:build linux

// Making and ending connections with librdmacm.
#include "bridge.h"
#if HDTX_HAS_HEADERS
#include "library.h"

enum {
	RESOLVE_TIMEOUT_MS = 2000,
	LISTEN_BACKLOG = 1024,
	ACK_TIMEOUT = 16, // 4.096 us << 16 = 268 ms for each try
	RETRIES = 6,      // SoftRoCE takes 7 to mean for ever
	WANTED_INLINE = 220, // with its headers, a Write fills four 64-byte blocks of an mlx5 queue
};

int hdtx_create_channel(struct rdma_event_channel **channel, int *fd)
{
	if ((*channel = hdtx_lib.rdma_create_event_channel()))
		*fd = (*channel)->fd;
	return error_if(!*channel);
}

void hdtx_destroy_channel(struct rdma_event_channel *channel) { hdtx_lib.rdma_destroy_event_channel(channel); }

static enum hdtx_event_kind kind_of(enum rdma_cm_event_type type)
{
	switch (type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
	case RDMA_CM_EVENT_ESTABLISHED:
		return HDTX_EVENT_ADVANCED;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		return HDTX_EVENT_REQUEST;
	case RDMA_CM_EVENT_REJECTED:
		return HDTX_EVENT_REJECTED;
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
	case RDMA_CM_EVENT_UNREACHABLE:
		return HDTX_EVENT_NO_ROUTE;
	case RDMA_CM_EVENT_CONNECT_ERROR:
	case RDMA_CM_EVENT_DISCONNECTED:
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return HDTX_EVENT_ENDED;
	default:
		return HDTX_EVENT_IGNORED;
	}
}

int hdtx_next_event(struct rdma_event_channel *channel, struct hdtx_event *out)
{
	struct rdma_cm_event *event;
	if (hdtx_lib.rdma_get_cm_event(channel, &event))
		return error_if(true);
	*out = (struct hdtx_event){
		.kind = kind_of(event->event),
		.status = event->status,
		.name = hdtx_lib.rdma_event_str(event->event),
		.tag = (uintptr_t)event->id->context,
		.request = event->event == RDMA_CM_EVENT_CONNECT_REQUEST ? event->id : NULL,
	};
	if (event->param.conn.private_data)
		memcpy(out->data, event->param.conn.private_data, event->param.conn.private_data_len);
	hdtx_lib.rdma_ack_cm_event(event);
	return 0;
}

int hdtx_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id)
{
	return error_if(hdtx_lib.rdma_create_id(channel, id, NULL, RDMA_PS_TCP));
}

void hdtx_destroy_id(struct rdma_cm_id *id)
{
	// The error state alone is not enough: SoftRoCE in Linux 6.1 lets data land after it.
	if (id->qp) {
		hdtx_lib.rdma_disconnect(id);
		hdtx_lib.rdma_destroy_qp(id);
	}
	hdtx_lib.rdma_destroy_id(id);
}

void hdtx_tag_id(struct rdma_cm_id *id, uintptr_t tag) { id->context = (void *)tag; }

struct hdtx_binding hdtx_binding_of(struct rdma_cm_id *id)
{
	return (struct hdtx_binding){id->verbs, id->port_num, ntohs(hdtx_lib.rdma_get_src_port(id))};
}

union socket_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static union socket_address socket_address(struct hdtx_address address)
{
	union socket_address s;
	if (address.is_ipv4) {
		s.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(address.port)};
		memcpy(&s.v4.sin_addr, address.ip, sizeof s.v4.sin_addr);
	} else {
		s.v6 = (struct sockaddr_in6){
			.sin6_family = AF_INET6, .sin6_port = htons(address.port), .sin6_scope_id = address.zone};
		memcpy(&s.v6.sin6_addr, address.ip, sizeof s.v6.sin6_addr);
	}
	return s;
}

int hdtx_bind(struct rdma_cm_id *id, struct hdtx_address address)
{
	union socket_address s = socket_address(address);
	return error_if(hdtx_lib.rdma_bind_addr(id, &s.any));
}

int hdtx_listen(struct rdma_cm_id *id) { return error_if(hdtx_lib.rdma_listen(id, LISTEN_BACKLOG)); }

int hdtx_resolve_address(struct rdma_cm_id *id, struct hdtx_address address)
{
	union socket_address s = socket_address(address);
	return error_if(hdtx_lib.rdma_resolve_addr(id, NULL, &s.any, RESOLVE_TIMEOUT_MS));
}

// A kernel without this option keeps its default of about 2 seconds, which is only slower.
static void shorten_ack_timeout(struct rdma_cm_id *id)
{
	uint8_t timeout = ACK_TIMEOUT;
	hdtx_lib.rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof timeout);
}

int hdtx_resolve_route(struct rdma_cm_id *id)
{
	shorten_ack_timeout(id);
	return error_if(hdtx_lib.rdma_resolve_route(id, RESOLVE_TIMEOUT_MS));
}

int hdtx_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_cq *cq, uint32_t sends, uint32_t receives,
		   uint32_t *max_inline)
{
	// No verb tells a device's inline limit, so ask for less until it agrees.
	for (uint32_t size = max_inline ? WANTED_INLINE : 0;; size /= 2) {
		struct ibv_qp_init_attr attr = {
			.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC,
			.cap = {.max_send_wr = sends, .max_recv_wr = receives, .max_send_sge = 1, .max_recv_sge = 1,
				.max_inline_data = size},
		};
		int error = error_if(hdtx_lib.rdma_create_qp(id, pd, &attr));
		if (!error && max_inline)
			*max_inline = attr.cap.max_inline_data;
		if (!error || !size)
			return error;
	}
}

int hdtx_connect(struct rdma_cm_id *id, const void *data, uint8_t size)
{
	struct rdma_conn_param param = {
		.private_data = data, .private_data_len = size,
		.initiator_depth = RDMA_MAX_INIT_DEPTH, .retry_count = RETRIES, .rnr_retry_count = RETRIES,
	};
	return error_if(hdtx_lib.rdma_connect(id, &param));
}

int hdtx_accept(struct rdma_cm_id *id, const void *data, uint8_t size)
{
	struct rdma_conn_param param = {
		.private_data = data, .private_data_len = size,
		.responder_resources = RDMA_MAX_RESP_RES, .rnr_retry_count = RETRIES,
	};
	shorten_ack_timeout(id);
	return error_if(hdtx_lib.rdma_accept(id, &param));
}

void hdtx_reject(struct rdma_cm_id *id, const void *data, uint8_t size) { hdtx_lib.rdma_reject(id, data, size); }
#endif
