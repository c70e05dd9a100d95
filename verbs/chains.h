// The C functions behind release chains. The conventions are those of bridge.h.
#pragma once
#include "bridge.h"

// ---- loopback.c ----

// The layout of offload.Segment.
struct hdtx_segment {
	uint64_t address;
	uint32_t length, key;
};

// The way from a port back to itself.
struct hdtx_path {
	uint8_t port, mtu, gid_index, gid[16];
	uint16_t lid;
	bool ethernet;
};

// Finds the active port that has the GID or, on InfiniBand, the first active one.
HDTX_API int hdtx_find_path(struct ibv_context *context, int ports, const uint8_t *gid, struct hdtx_path *path);
// Makes a queue pair that is connected to itself. Its receives have two scatter entries.
HDTX_API int hdtx_create_loopback(struct ibv_pd *pd, struct hdtx_path path, struct ibv_cq *send_cq, uint32_t sends,
				  struct ibv_cq *receive_cq, uint32_t receives, struct ibv_qp **qp);
// The same for the queue pair of a connection.
HDTX_API int hdtx_create_patched_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_cq *send_cq, uint32_t sends,
				    struct ibv_cq *receive_cq, uint32_t receives, struct ibv_qp **qp);
HDTX_API int hdtx_fail_qp(struct ibv_qp *qp);
HDTX_API void hdtx_destroy_qp(struct ibv_qp *qp);
// Posts a Write, which is not signalled, or a FetchAdd or a Send, which are.
HDTX_API int hdtx_post_one(struct ibv_qp *qp, enum hdtx_op op, struct hdtx_segment local, struct hdtx_segment remote, uint64_t addend);
HDTX_API int hdtx_post_scatter(struct ibv_qp *qp, struct hdtx_segment first, struct hdtx_segment second);

// ---- mlx5.c ----

struct mlx5dv_devx_obj;
struct mlx5dv_devx_uar;
struct mlx5dv_devx_umem;

// A completion queue that is read directly, since ibv_poll_cq knows no DEVX queue pair.
struct hdtx_raw_cq {
	uint8_t *entries;
	uint32_t *record;
	uint32_t number, count, entry_size;
	uint64_t taken;
};

HDTX_API bool hdtx_is_mellanox(struct ibv_context *context);
// Loads libmlx5. Returns NULL, or the loader's complaint. Nothing below may be called unless it has succeeded.
HDTX_API const char *hdtx_load_mlx5(void);
HDTX_API bool hdtx_is_mlx5(struct ibv_context *context);
HDTX_API int hdtx_domain_number(struct ibv_pd *pd, uint32_t *number);
// Makes a completion queue that a WAIT may name.
HDTX_API int hdtx_create_awaited_cq(struct ibv_context *context, int size, struct hdtx_cq *cq);
HDTX_API int hdtx_expose_cq(struct ibv_cq *cq, struct hdtx_raw_cq *raw);
// Takes the successful completions. Returns 0, or 0x100 plus the syndrome of one that failed.
HDTX_API int hdtx_drain_raw_cq(struct hdtx_raw_cq *raw);
HDTX_API int hdtx_devx_query(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size);
HDTX_API int hdtx_devx_create(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size,
			      struct mlx5dv_devx_obj **object);
HDTX_API int hdtx_devx_modify(struct mlx5dv_devx_obj *object, const void *in, size_t in_size, void *out, size_t out_size);
HDTX_API void hdtx_devx_destroy(struct mlx5dv_devx_obj *object);
HDTX_API int hdtx_devx_register(struct ibv_context *context, uintptr_t address, size_t size, struct mlx5dv_devx_umem **memory, uint32_t *id);
HDTX_API void hdtx_devx_deregister(struct mlx5dv_devx_umem *memory);
HDTX_API int hdtx_alloc_doorbell(struct ibv_context *context, struct mlx5dv_devx_uar **doorbell, uint32_t *page);
HDTX_API void hdtx_free_doorbell(struct mlx5dv_devx_uar *doorbell);
// Publishes a send queue's producer counter, and the start of its latest entry.
HDTX_API void hdtx_ring_doorbell(struct mlx5dv_devx_uar *doorbell, uintptr_t record, uint16_t counter, const void *entry);
