//go:build linux

// Devices, and the resources that belong to one.
#include "bridge.h"
#if HDTX_HAS_HEADERS
#include "library.h"

enum { SOFTROCE_VENDOR = 0xffffff };

int hdtx_count_devices(void)
{
	int count = 0;
	struct ibv_device **list = hdtx_lib.ibv_get_device_list(&count);
	if (!list)
		return 0;
	hdtx_lib.ibv_free_device_list(list);
	return count;
}

struct ibv_context **hdtx_list_devices(int *count) { return hdtx_lib.rdma_get_devices(count); }
void hdtx_free_devices(struct ibv_context **list) { hdtx_lib.rdma_free_devices(list); }

// ibv_query_device_ex would do, but its fallback needs the library at link time.
static bool uses_pci_atomics(struct ibv_context *context)
{
	struct verbs_context *extended = verbs_get_ctx_op(context, query_device_ex);
	struct ibv_device_attr_ex attr = {0};
	return extended && !extended->query_device_ex(context, NULL, &attr, sizeof attr) &&
	       (attr.pci_atomic_caps.fetch_add || attr.pci_atomic_caps.compare_swap);
}

int hdtx_query_device(struct ibv_context *context, struct hdtx_device *device)
{
	struct ibv_device_attr attr;
	int error = hdtx_lib.ibv_query_device(context, &attr);
	if (error)
		return error;
	*device = (struct hdtx_device){
		.name = context->device->name,
		.atomics = attr.atomic_cap == IBV_ATOMIC_NONE ? "none" : attr.atomic_cap == IBV_ATOMIC_HCA ? "device" : "global",
		.ports = attr.phys_port_cnt,
		.max_completions = attr.max_cqe,
		.has_atomics = attr.atomic_cap != IBV_ATOMIC_NONE,
		.is_softroce = attr.vendor_id == SOFTROCE_VENDOR,
		.pci_atomics = uses_pci_atomics(context),
	};
	return 0;
}

static const char *state_name(enum ibv_port_state state)
{
	switch (state) {
	case IBV_PORT_DOWN: return "down";
	case IBV_PORT_INIT: return "init";
	case IBV_PORT_ARMED: return "armed";
	case IBV_PORT_ACTIVE: return "active";
	default: return "unknown";
	}
}

int hdtx_query_port(struct ibv_context *context, int number, struct hdtx_port *port)
{
	struct ibv_port_attr attr = {0}; // the exported function fills a prefix of it
	int error = hdtx_lib.ibv_query_port(context, number, (void *)&attr);
	*port = (struct hdtx_port){
		.state = state_name(attr.state),
		.link_layer = attr.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand",
		.mtu = 128 << attr.active_mtu,
		.gids = attr.gid_tbl_len,
		.active = attr.state == IBV_PORT_ACTIVE,
	};
	return error;
}

bool hdtx_query_gid(struct ibv_context *context, int port, int index, uint8_t *out)
{
	union ibv_gid gid = {0};
	if (hdtx_lib.ibv_query_gid(context, port, index, &gid) || !gid.global.interface_id)
		return false;
	memcpy(out, gid.raw, sizeof gid.raw);
	return true;
}

int hdtx_alloc_pd(struct ibv_context *context, struct ibv_pd **pd)
{
	return error_if(!(*pd = hdtx_lib.ibv_alloc_pd(context)));
}

void hdtx_free_pd(struct ibv_pd *pd) { hdtx_lib.ibv_dealloc_pd(pd); }

int hdtx_register(struct ibv_pd *pd, uintptr_t address, size_t size, bool remote, struct hdtx_registration *out)
{
	// Never IBV_ACCESS_RELAXED_ORDERING: the protocol needs Writes to land in order.
	int access = IBV_ACCESS_LOCAL_WRITE;
	if (remote)
		access |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_mr *mr = hdtx_lib.ibv_reg_mr(pd, (void *)address, size, access);
	if (mr)
		*out = (struct hdtx_registration){mr, mr->lkey, mr->rkey};
	return error_if(!mr);
}

void hdtx_deregister(struct ibv_mr *mr) { hdtx_lib.ibv_dereg_mr(mr); }

int hdtx_create_cq(struct ibv_context *context, int size, struct hdtx_cq *out)
{
	struct ibv_comp_channel *channel = hdtx_lib.ibv_create_comp_channel(context);
	struct ibv_cq *cq = channel ? hdtx_lib.ibv_create_cq(context, size, NULL, channel, 0) : NULL;
	int error = error_if(!cq);
	if (cq)
		*out = (struct hdtx_cq){channel, cq, channel->fd};
	else if (channel)
		hdtx_lib.ibv_destroy_comp_channel(channel);
	return error;
}

void hdtx_destroy_cq(struct hdtx_cq *cq)
{
	hdtx_lib.ibv_destroy_cq(cq->cq);
	hdtx_lib.ibv_destroy_comp_channel(cq->channel);
}

void hdtx_arm_cq(struct hdtx_cq *cq) { hdtx_arm_cq_for(cq, false); }

void hdtx_arm_cq_for(struct hdtx_cq *cq, bool solicited_only)
{
	struct ibv_cq *source;
	void *context;
	while (!hdtx_lib.ibv_get_cq_event(cq->channel, &source, &context))
		hdtx_lib.ibv_ack_cq_events(source, 1);
	ibv_req_notify_cq(cq->cq, solicited_only);
}
#endif
