// The C functions that Go calls. This file names rdma-core's types without defining
// them, so the Go half compiles the same whether or not their headers are installed.
//
// Unless it says otherwise, a function that returns int returns 0 or an error number.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(HDTX_REQUIRE_HEADERS) || (__has_include(<infiniband/verbs.h>) && __has_include(<rdma/rdma_cma.h>))
#define HDTX_HAS_HEADERS 1
#define HDTX_API
#else
#define HDTX_HAS_HEADERS 0
#define HDTX_API __attribute__((weak)) // left undefined, and never called
#endif

struct ibv_comp_channel;
struct ibv_context;
struct ibv_cq;
struct ibv_mr;
struct ibv_pd;
struct ibv_qp;
struct rdma_cm_id;
struct rdma_event_channel;

// ---- library.c ----

// Loads the libraries. Returns NULL, or the loader's complaint.
HDTX_API const char *hdtx_load(void);
HDTX_API const char *hdtx_status_text(int status);

// ---- device.c ----

struct hdtx_device {
	const char *name, *atomics;
	int ports, max_completions;
	bool has_atomics, pci_atomics, is_softroce;
};

struct hdtx_port {
	const char *state, *link_layer;
	int mtu, gids;
	bool active;
};

// A completion queue and the channel that reports on it.
struct hdtx_cq {
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	int fd;
};

struct hdtx_registration {
	struct ibv_mr *mr;
	uint32_t lkey, rkey;
};

// Counts the devices without opening them.
HDTX_API int hdtx_count_devices(void);
// Returns the devices that librdmacm could open. They stay open for good.
HDTX_API struct ibv_context **hdtx_list_devices(int *count);
HDTX_API void hdtx_free_devices(struct ibv_context **list);
HDTX_API int hdtx_query_device(struct ibv_context *context, struct hdtx_device *device);
HDTX_API int hdtx_query_port(struct ibv_context *context, int number, struct hdtx_port *port);
HDTX_API bool hdtx_query_gid(struct ibv_context *context, int port, int index, uint8_t *gid);
HDTX_API int hdtx_alloc_pd(struct ibv_context *context, struct ibv_pd **pd);
HDTX_API void hdtx_free_pd(struct ibv_pd *pd);
HDTX_API int hdtx_register(struct ibv_pd *pd, uintptr_t address, size_t size, bool remote, struct hdtx_registration *out);
HDTX_API void hdtx_deregister(struct ibv_mr *mr);
HDTX_API int hdtx_create_cq(struct ibv_context *context, int size, struct hdtx_cq *cq);
HDTX_API void hdtx_destroy_cq(struct hdtx_cq *cq);
// Discards old events and asks for one at the next completion. The descriptor must be non-blocking.
HDTX_API void hdtx_arm_cq(struct hdtx_cq *cq);
// The same, or if asked, only at the next that failed or whose Send solicited an event.
HDTX_API void hdtx_arm_cq_for(struct hdtx_cq *cq, bool solicited_only);

// ---- cm.c ----

enum hdtx_event_kind {
	HDTX_EVENT_IGNORED,
	HDTX_EVENT_ADVANCED, // the address or route was resolved, or the connection established
	HDTX_EVENT_REQUEST,
	HDTX_EVENT_REJECTED,
	HDTX_EVENT_NO_ROUTE,
	HDTX_EVENT_ENDED,
};

// A copy of an event that has been acknowledged.
struct hdtx_event {
	enum hdtx_event_kind kind;
	int status;
	const char *name;
	uintptr_t tag;              // of the id that the event concerns
	struct rdma_cm_id *request; // the new id of a request
	uint8_t data[256];          // private data, padded with zeros
};

// Where an id is bound. The context is NULL if that is not to one device.
struct hdtx_binding {
	struct ibv_context *context;
	int device_port;
	uint16_t ip_port;
};

struct hdtx_address {
	uint8_t ip[16]; // an IPv4 address takes the first four bytes
	uint32_t zone;
	uint16_t port;
	bool is_ipv4;
};

HDTX_API int hdtx_create_channel(struct rdma_event_channel **channel, int *fd);
HDTX_API void hdtx_destroy_channel(struct rdma_event_channel *channel);
HDTX_API int hdtx_next_event(struct rdma_event_channel *channel, struct hdtx_event *event);
HDTX_API int hdtx_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id);
// Disconnects the id and destroys it with its queue pair. After that no request lands.
HDTX_API void hdtx_destroy_id(struct rdma_cm_id *id);
HDTX_API void hdtx_tag_id(struct rdma_cm_id *id, uintptr_t tag);
HDTX_API struct hdtx_binding hdtx_binding_of(struct rdma_cm_id *id);
HDTX_API int hdtx_bind(struct rdma_cm_id *id, struct hdtx_address address);
HDTX_API int hdtx_listen(struct rdma_cm_id *id);
HDTX_API int hdtx_resolve_address(struct rdma_cm_id *id, struct hdtx_address address);
HDTX_API int hdtx_resolve_route(struct rdma_cm_id *id);
HDTX_API int hdtx_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_cq *cq, uint32_t sends,
			    uint32_t receives, uint32_t *max_inline);
HDTX_API int hdtx_connect(struct rdma_cm_id *id, const void *data, uint8_t size);
HDTX_API int hdtx_accept(struct rdma_cm_id *id, const void *data, uint8_t size);
HDTX_API void hdtx_reject(struct rdma_cm_id *id, const void *data, uint8_t size);

// ---- initiator.c ----

// Both directions use credits, so that no SEND meets an empty receive queue.
//
// The node sends reports: empty SENDs whose immediate data counts the messages that it has
// answered (high 24 bits) and whose receives it has replaced (low 8 bits). The initiator
// counts the reports that it has taken in the immediate data of each message, or of an
// empty SEND once half a window of them has gone unacknowledged.
enum {
	HDTX_WINDOW = 64, // messages, or reports, that may be ahead of the peer's count
	HDTX_DELIVERED_BITS = 8,
	HDTX_MAX_MESSAGE = 4096,
	HDTX_MAX_TRANSFER = 1 << 20,
};

enum hdtx_op { HDTX_READ, HDTX_WRITE, HDTX_FETCH_ADD, HDTX_COMPARE_SWAP, HDTX_SEND };

// The layout of fabric.Request.
struct hdtx_request {
	uint64_t remote, operand, swap;
	uint32_t local, length, buffer;
	uint8_t op;
	uint8_t ends_batch; // padding to Go, so meaningful only in the backlog
};

enum hdtx_failure {
	HDTX_HEALTHY,
	HDTX_FAILED_COMPLETION, // cause is its status
	HDTX_FAILED_POST,       // cause is an error number
	HDTX_FAILED_REQUEST,    // see refused
	HDTX_FAILED_REPORT,     // a report counts more than was sent
};

// Remote memory, registered in pieces of 1 << piece_shift bytes.
struct hdtx_target {
	uint64_t base, size;
	uint32_t *keys;
	uint32_t piece_shift;
	bool fence_reads; // a Read could pass an earlier atomic
	bool split_odd_ends; // a transfer that starts or ends inside a word could tear other words
};

struct hdtx_endpoint;

struct hdtx_conn {
	uint64_t completed, batches; // batches finished, and wholly on the send queue
	uint64_t retired, posted;    // work requests
	uint64_t answered, delivered, sent; // Sends
	uint32_t acknowledged, reports;
	struct hdtx_endpoint *endpoint;
	struct ibv_qp *qp;
	struct hdtx_target target;
	uint32_t slot, depth, max_inline;
	bool atomic_unfenced;
	struct hdtx_request *backlog; // those from head to tail wait for room or credit
	size_t head, tail, capacity;
	enum hdtx_failure failure;
	int cause;
	struct hdtx_request refused;
};

HDTX_API struct hdtx_endpoint *hdtx_create_endpoint(struct hdtx_cq cq);
HDTX_API void hdtx_destroy_endpoint(struct hdtx_endpoint *e);
// Enters a buffer in the table that requests index. Size 0 removes it.
HDTX_API int hdtx_set_buffer(struct hdtx_endpoint *e, uint32_t id, uintptr_t address, uint32_t size, uint32_t lkey);
// Gives the id a queue pair that is ready for reports. Destroy the id before the connection.
HDTX_API int hdtx_create_conn(struct hdtx_endpoint *e, struct rdma_cm_id *id, struct ibv_pd *pd, uint32_t depth,
			      struct hdtx_conn **out);
HDTX_API void hdtx_destroy_conn(struct hdtx_conn *c);
// Copies the target and its keys.
HDTX_API int hdtx_set_target(struct hdtx_conn *c, struct hdtx_target target, const uint32_t *keys, size_t count);
HDTX_API void hdtx_post(struct hdtx_conn *c, const struct hdtx_request *batch, size_t count);
// Returns whether a connection has failed since the last call.
HDTX_API bool hdtx_poll(struct hdtx_endpoint *e);
// Returns whether hdtx_poll has news. If not, the next completion makes the channel readable.
HDTX_API bool hdtx_prepare_sleep(struct hdtx_endpoint *e);

// ---- responder.c ----

struct hdtx_completion {
	uint64_t id;
	uint32_t length, acknowledged;
	bool failed, is_receive;
};

HDTX_API int hdtx_post_receive(struct rdma_cm_id *id, uint64_t wr_id, uintptr_t address, uint32_t lkey);
HDTX_API int hdtx_post_report(struct rdma_cm_id *id, uint64_t wr_id, uint32_t answered, uint8_t delivered, bool signal);
HDTX_API bool hdtx_next_completion(struct ibv_cq *cq, struct hdtx_completion *out);
