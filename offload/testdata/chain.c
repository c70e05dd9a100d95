// Prints the entries of one chain, and its patch, laid out by rdma-core's own structures and setters.
// The header has no WAIT or SEND_EN, so only their control segments come from it.
#include <infiniband/mlx5dv.h>
#include <stdio.h>

enum { K = 40001, CONTROL = 0x111, WORK = 0x222, KEY = 0x4455, REGION_KEY = 0x6677, QUEUE = 512 * 64 };
static const uint64_t memory = 0x7f0000100000, base = 0x7e0000000000, scratch = memory + 2 * QUEUE + 256 * 32;

static void print(const void *bytes, size_t size)
{
	for (size_t i = 0; i < size; i++)
		printf("%02x", ((const uint8_t *)bytes)[i]);
	puts("");
}

int main(void)
{
	struct {
		struct mlx5_wqe_ctrl_seg control;
		struct mlx5_wqe_raddr_seg remote;
		struct mlx5_wqe_data_seg data;
	} write = {.remote = {htobe64(scratch), htobe32(KEY)}};
	mlx5dv_set_ctrl_seg(&write.control, (uint16_t)(2 * K), MLX5_OPCODE_RDMA_WRITE, 0, WORK, 0, sizeof write / 16, 0, 0);
	mlx5dv_set_data_seg(&write.data, 8, KEY, scratch + 8);
	print(&write, sizeof write);

	struct {
		struct mlx5_wqe_ctrl_seg control;
		struct mlx5_wqe_raddr_seg remote;
		struct mlx5_wqe_atomic_seg atomic;
		struct mlx5_wqe_data_seg data;
	} add = {.remote = {htobe64(base + 24), htobe32(REGION_KEY)}};
	mlx5dv_set_ctrl_seg(&add.control, (uint16_t)(2 * K + 1), MLX5_OPCODE_ATOMIC_FA, 0, WORK, MLX5_WQE_CTRL_CQ_UPDATE, sizeof add / 16, 0, 0);
	mlx5dv_set_data_seg(&add.data, 8, KEY, scratch + 16);
	print(&add, sizeof add);

	struct mlx5_wqe_ctrl_seg control = {0};
	mlx5dv_set_ctrl_seg(&control, (uint16_t)(2 * K), 0x0f, 0, CONTROL, 0, 2, 0, 0);
	print(&control, sizeof control);
	mlx5dv_set_ctrl_seg(&control, (uint16_t)(2 * K + 1), 0x17, 0, CONTROL, 0, 2, 0, 0);
	print(&control, sizeof control);

	struct mlx5_wqe_data_seg scatter[2];
	uint64_t first = memory + QUEUE + 2 * K * MLX5_SEND_WQE_BB % QUEUE;
	mlx5dv_set_data_seg(&scatter[0], sizeof write.remote + sizeof write.data, KEY, first + offsetof(__typeof__(write), remote));
	mlx5dv_set_data_seg(&scatter[1], sizeof add.atomic.swap_add, KEY, first + MLX5_SEND_WQE_BB + offsetof(__typeof__(add), atomic.swap_add));
	print(scatter, sizeof scatter);

	struct {
		struct mlx5_wqe_raddr_seg remote;
		struct mlx5_wqe_data_seg data;
		__be64 addend;
	} patch = {.remote = {htobe64(base + 0x9000), htobe32(REGION_KEY)}, .addend = htobe64(1)};
	mlx5dv_set_data_seg(&patch.data, 0x420, REGION_KEY, base + 0x1000);
	print(&patch, sizeof patch);
}
