//go:build linux

// ConnectX cards, through libmlx5's DEVX interface. Go encodes the commands and the queues' entries.
#include "chains.h"
#if HDTX_HAS_HEADERS
#include "library.h"
#include <dlfcn.h>
#include <endian.h>
#include <infiniband/mlx5dv.h>

enum { MELLANOX_VENDOR = 0x02c9 };

#define MLX5_FUNCTIONS(X) \
	X(mlx5dv_devx_alloc_uar) X(mlx5dv_devx_free_uar) X(mlx5dv_devx_general_cmd) X(mlx5dv_devx_obj_create) \
	X(mlx5dv_devx_obj_destroy) X(mlx5dv_devx_obj_modify) X(mlx5dv_devx_umem_dereg) X(mlx5dv_devx_umem_reg) \
	X(mlx5dv_init_obj) X(mlx5dv_is_supported)

#define DECLARE(name) __typeof__(name) *name;
static struct {
	MLX5_FUNCTIONS(DECLARE)
} mlx5;

// Orders every earlier access before every later one, as the card sees them, write-combining stores included.
static inline void device_barrier(void)
{
#if defined(__x86_64__)
	__asm__ volatile("mfence" ::: "memory");
#elif defined(__aarch64__)
	__asm__ volatile("dsb sy" ::: "memory");
#else
	__sync_synchronize();
#endif
}

bool hdtx_is_mellanox(struct ibv_context *context)
{
	struct ibv_device_attr attr;
	return !hdtx_lib.ibv_query_device(context, &attr) && attr.vendor_id == MELLANOX_VENDOR;
}

const char *hdtx_load_mlx5(void)
{
	void *library = dlopen("libmlx5.so.1", RTLD_NOW);
	if (!library)
		return hdtx_complaint();
#define RESOLVE(name) if (!(mlx5.name = dlsym(library, #name))) return hdtx_complaint();
	MLX5_FUNCTIONS(RESOLVE)
	return NULL;
}

bool hdtx_is_mlx5(struct ibv_context *context) { return mlx5.mlx5dv_is_supported(context->device); }

int hdtx_domain_number(struct ibv_pd *pd, uint32_t *number)
{
	struct mlx5dv_pd out = {0};
	int error = mlx5.mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {pd, &out}}, MLX5DV_OBJ_PD);
	*number = out.pdn;
	return error;
}

int hdtx_create_awaited_cq(struct ibv_context *context, int size, struct hdtx_cq *out)
{
	struct ibv_comp_channel *channel = hdtx_lib.ibv_create_comp_channel(context);
	if (!channel)
		return error_if(true);
	struct ibv_cq_init_attr_ex attr = {
		.cqe = size, .channel = channel, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
	};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(context, &attr);
	int error = error_if(!cq);
	if (cq)
		*out = (struct hdtx_cq){channel, ibv_cq_ex_to_cq(cq), channel->fd};
	else
		hdtx_lib.ibv_destroy_comp_channel(channel);
	return error;
}

int hdtx_expose_cq(struct ibv_cq *cq, struct hdtx_raw_cq *raw)
{
	struct mlx5dv_cq out = {0};
	int error = mlx5.mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {cq, &out}}, MLX5DV_OBJ_CQ);
	*raw = (struct hdtx_raw_cq){
		.entries = out.buf, .record = out.dbrec, .number = out.cqn, .count = out.cqe_cnt, .entry_size = out.cqe_size};
	return error;
}

int hdtx_drain_raw_cq(struct hdtx_raw_cq *raw)
{
	for (;; raw->taken++) {
		// A long entry ends with the 64 bytes that a short one has.
		uint8_t *end = raw->entries + (raw->taken % raw->count + 1) * raw->entry_size;
		struct mlx5_cqe64 *entry = (struct mlx5_cqe64 *)end - 1;
		uint8_t last = *(volatile uint8_t *)&entry->op_own, opcode = last >> 4;
		if (opcode == MLX5_CQE_INVALID || (last & MLX5_CQE_OWNER_MASK) != raw->taken / raw->count % 2)
			break;
		if (opcode != MLX5_CQE_REQ) {
			device_barrier();
			return 0x100 | ((struct mlx5_err_cqe *)entry)->syndrome;
		}
	}
	device_barrier();
	*(volatile uint32_t *)raw->record = htobe32(raw->taken & 0xffffff);
	return 0;
}

int hdtx_devx_query(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size)
{
	return mlx5.mlx5dv_devx_general_cmd(context, in, in_size, out, out_size);
}

int hdtx_devx_create(struct ibv_context *context, const void *in, size_t in_size, void *out, size_t out_size,
		     struct mlx5dv_devx_obj **object)
{
	return error_if(!(*object = mlx5.mlx5dv_devx_obj_create(context, in, in_size, out, out_size)));
}

int hdtx_devx_modify(struct mlx5dv_devx_obj *object, const void *in, size_t in_size, void *out, size_t out_size)
{
	return mlx5.mlx5dv_devx_obj_modify(object, in, in_size, out, out_size);
}

void hdtx_devx_destroy(struct mlx5dv_devx_obj *object) { mlx5.mlx5dv_devx_obj_destroy(object); }

int hdtx_devx_register(struct ibv_context *context, uintptr_t address, size_t size, struct mlx5dv_devx_umem **memory, uint32_t *id)
{
	if ((*memory = mlx5.mlx5dv_devx_umem_reg(context, (void *)address, size, IBV_ACCESS_LOCAL_WRITE)))
		*id = (*memory)->umem_id;
	return error_if(!*memory);
}

void hdtx_devx_deregister(struct mlx5dv_devx_umem *memory) { mlx5.mlx5dv_devx_umem_dereg(memory); }

int hdtx_alloc_doorbell(struct ibv_context *context, struct mlx5dv_devx_uar **doorbell, uint32_t *page)
{
	if ((*doorbell = mlx5.mlx5dv_devx_alloc_uar(context, MLX5DV_UAR_ALLOC_TYPE_NC)) ||
	    (*doorbell = mlx5.mlx5dv_devx_alloc_uar(context, MLX5DV_UAR_ALLOC_TYPE_BF)))
		*page = (*doorbell)->page_id;
	return error_if(!*doorbell);
}

void hdtx_free_doorbell(struct mlx5dv_devx_uar *doorbell) { mlx5.mlx5dv_devx_free_uar(doorbell); }

void hdtx_ring_doorbell(struct mlx5dv_devx_uar *doorbell, uintptr_t record, uint16_t counter, const void *entry)
{
	uint64_t start;
	memcpy(&start, entry, sizeof start);
	device_barrier();
	((volatile uint32_t *)record)[MLX5_SND_DBR] = htobe32(counter);
	device_barrier();
	*(volatile uint64_t *)doorbell->reg_addr = start;
	device_barrier();
}
#endif
