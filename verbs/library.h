// The functions of rdma-core that are looked up at run time. The data path needs none:
// it is inline in the headers, and goes through each device's own table.
#pragma once
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>

// These macros would expand to calls that need the library at link time.
#undef ibv_query_port
#undef ibv_reg_mr

#define VERBS_FUNCTIONS(X) \
	X(ibv_ack_cq_events) X(ibv_alloc_pd) X(ibv_create_comp_channel) X(ibv_create_cq) X(ibv_dealloc_pd) \
	X(ibv_dereg_mr) X(ibv_destroy_comp_channel) X(ibv_destroy_cq) X(ibv_free_device_list) X(ibv_get_cq_event) \
	X(ibv_get_device_list) X(ibv_query_device) X(ibv_query_gid) X(ibv_query_port) X(ibv_reg_mr) \
	X(ibv_wc_status_str) X(ibv_create_qp) X(ibv_destroy_qp) X(ibv_modify_qp)

#define CM_FUNCTIONS(X) \
	X(rdma_accept) X(rdma_ack_cm_event) X(rdma_bind_addr) X(rdma_connect) X(rdma_create_event_channel) \
	X(rdma_create_id) X(rdma_create_qp) X(rdma_destroy_event_channel) X(rdma_destroy_id) X(rdma_destroy_qp) \
	X(rdma_disconnect) X(rdma_event_str) X(rdma_free_devices) X(rdma_get_cm_event) X(rdma_get_devices) \
	X(rdma_get_src_port) X(rdma_listen) X(rdma_reject) X(rdma_resolve_addr) X(rdma_resolve_route) \
	X(rdma_set_option)

#define DECLARE(name) __typeof__(name) *name;
extern struct hdtx_library {
	VERBS_FUNCTIONS(DECLARE)
	CM_FUNCTIONS(DECLARE)
} hdtx_lib;
#undef DECLARE

// Returns why dlopen or dlsym has just failed.
const char *hdtx_complaint(void);

// Returns the error number of a call that reports through errno, or 0.
static inline int error_if(bool failed) { return !failed ? 0 : errno ? errno : EIO; }
