//go:build linux

// The compute node's data path: posting batches and collecting their completions.
//
// Requests go to the send queue in order, as chains whose last link is signalled. The first
// one that lacks room, lacks a Send credit or is invalid waits in the backlog with all that
// follow it, and each completion retries the backlog. Since every chain ends in a signal and
// the node reports on Sends, a waiting request always has a completion coming.
#include "bridge.h"
#if HDTX_HAS_HEADERS
#include "library.h"

enum {
	MAX_CHAIN = 512,
	MAX_POLL = 32,
	MAX_UNANSWERED = UINT32_MAX >> HDTX_DELIVERED_BITS, // what a report can count
	SIGNAL_BYTES = 1 << 20, // ends a chain: long transfers must show progress, or they could miss the deadline
	KEPT_BACKLOG = 1 << 14, // a backlog that has grown past this many requests is freed once empty
};

struct buffer {
	uintptr_t address;
	uint32_t size, lkey;
};

struct link {
	struct ibv_send_wr wr;
	struct ibv_sge sge;
};

struct hdtx_endpoint {
	struct hdtx_cq cq;
	struct buffer *buffers;
	struct hdtx_conn **conns; // slots are never reused, as a closed connection's completions may remain
	uint32_t buffer_count, conn_count;
	bool failure_unreported;
	int held; // completions in wc that hdtx_prepare_sleep took
	struct ibv_wc wc[MAX_POLL];
	struct link chain[MAX_CHAIN]; // linked once; a post cuts it short and mends it
};

static inline uint64_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }

// An id holds the connection's slot, and how many work requests and batches are
// finished once this request is. Far fewer than 2^16 of either are ever in flight.
static inline uint64_t work_request_id(uint64_t slot, uint16_t requests, uint16_t batches)
{
	return slot << 32 | (uint64_t)requests << 16 | batches;
}

static void fail(struct hdtx_conn *c, enum hdtx_failure failure, int cause)
{
	if (c->failure)
		return;
	c->failure = failure;
	c->cause = cause;
	c->endpoint->failure_unreported = true;
}

// ---- Posting ----

static inline bool fits_buffer(const struct buffer *buffers, uint32_t count, const struct hdtx_request *r)
{
	return r->buffer < count && (uint64_t)r->local + r->length <= buffers[r->buffer].size;
}

// For any request but a Send.
static inline bool fits_target(uint64_t size, const struct hdtx_request *r)
{
	uint64_t end;
	if (__builtin_add_overflow(r->remote, r->length, &end) || end > size)
		return false;
	if (r->op <= HDTX_WRITE)
		return r->length - 1 < HDTX_MAX_TRANSFER;
	return r->op <= HDTX_COMPARE_SWAP && r->length == 8 && (r->remote | r->local) % 8 == 0;
}

static bool is_valid(const struct hdtx_conn *c, const struct hdtx_request *r)
{
	return fits_buffer(c->endpoint->buffers, c->endpoint->buffer_count, r) &&
	       (r->op == HDTX_SEND ? r->length - 1 < HDTX_MAX_MESSAGE : fits_target(c->target.size, r));
}

// Returns how much of a transfer one work request can carry. SoftRoCE copies with the kernel's
// memcpy, which keeps words whole only if the copy starts and ends between words.
static inline uint32_t first_part(const struct hdtx_target *target, uint64_t offset, uint32_t length)
{
	uint64_t piece = 1ull << target->piece_shift;
	length = min(length, piece - (offset & (piece - 1)));
	if (!target->split_odd_ends)
		return length;
	return offset % 8 || length < 8 ? min(length, 8 - offset % 8) : length & ~7u;
}

// chain is a chain that is being filled. It copies what every link needs, since the compiler
// would otherwise load that again after each store to a link.
struct chain {
	struct link *link, *end;
	const struct buffer *buffers;
	uint32_t buffer_count, max_inline;
	struct hdtx_target target;
	uint64_t id; // of an unsignalled link, whose completion can only be a failure
	uint64_t unsignalled_bytes;
	unsigned read_flags; // a fence, if the next Read follows an atomic
};

// Fills the next link with the part of r that begins `done` bytes in.
static inline struct ibv_send_wr *add_link(struct chain *chain, const struct hdtx_request *r, uint32_t done, uint32_t length)
{
	const struct buffer *buffer = &chain->buffers[r->buffer];
	struct link *link = chain->link++;
	link->sge.addr = buffer->address + r->local + done;
	link->sge.length = length;
	link->sge.lkey = buffer->lkey;
	link->wr.wr_id = chain->id;
	chain->unsignalled_bytes += length;
	return &link->wr;
}

// The part must lie within one piece of the target.
static inline __attribute__((always_inline)) void add_part(struct chain *chain, const struct hdtx_request *r, uint32_t done, uint32_t length)
{
	uint64_t offset = r->remote + done;
	uint32_t rkey = chain->target.keys[offset >> chain->target.piece_shift];
	uint8_t op = r->op;
	struct ibv_send_wr *wr = add_link(chain, r, done, length);
	if (op > HDTX_WRITE) {
		wr->opcode = op == HDTX_FETCH_ADD ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
		wr->send_flags = 0;
		wr->wr.atomic.remote_addr = chain->target.base + offset;
		wr->wr.atomic.compare_add = r->operand;
		wr->wr.atomic.swap = r->swap;
		wr->wr.atomic.rkey = rkey;
		chain->read_flags = chain->target.fence_reads ? IBV_SEND_FENCE : 0;
		return;
	}
	wr->wr.rdma.remote_addr = chain->target.base + offset;
	wr->wr.rdma.rkey = rkey;
	if (op == HDTX_READ) {
		wr->opcode = IBV_WR_RDMA_READ;
		wr->send_flags = chain->read_flags;
		chain->read_flags = 0;
	} else {
		wr->opcode = IBV_WR_RDMA_WRITE;
		wr->send_flags = length <= chain->max_inline ? IBV_SEND_INLINE : 0;
	}
}

// Returns at most how many links a transfer needs beyond the first.
static inline uint64_t cuts(const struct hdtx_target *target, const struct hdtx_request *r)
{
	uint64_t pieces = ((r->remote + r->length - 1) >> target->piece_shift) - (r->remote >> target->piece_shift);
	return pieces + (target->split_odd_ends && (r->remote | r->length) % 8 ? 2 : 0);
}

// Adds the requests that are valid and need one link, which nearly all are, and returns the first that is left.
static const struct hdtx_request *add_plain(struct chain *filling, const struct hdtx_request *r, const struct hdtx_request *end)
{
	struct chain chain = *filling;
	end = r + min(end - r, chain.end - chain.link);
	const uint64_t piece = 1ull << chain.target.piece_shift, odd = chain.target.split_odd_ends ? 7 : 0;
	for (; r < end && chain.unsignalled_bytes < SIGNAL_BYTES; r++) {
		if (!fits_buffer(chain.buffers, chain.buffer_count, r) || !fits_target(chain.target.size, r) ||
		    ((r->remote + r->length - 1) ^ r->remote) >= piece || (r->remote | r->length) & odd)
			break;
		add_part(&chain, r, 0, r->length);
	}
	*filling = chain;
	return r;
}

// Adds any request, unless it is invalid or lacks room or credit.
static bool add_any(struct hdtx_conn *c, struct chain *chain, const struct hdtx_request *r)
{
	if (!is_valid(c, r)) {
		if (c->posted == c->retired && chain->link == c->endpoint->chain) { // as on a NIC, the requests before it finish first
			c->refused = *r;
			fail(c, HDTX_FAILED_REQUEST, 0);
		}
		return false;
	}
	if (r->op == HDTX_SEND) {
		if (c->sent - c->delivered == HDTX_WINDOW || c->sent - c->answered == MAX_UNANSWERED)
			return false;
		struct ibv_send_wr *wr = add_link(chain, r, 0, r->length);
		wr->opcode = IBV_WR_SEND_WITH_IMM;
		wr->imm_data = htonl(c->acknowledged = c->reports);
		wr->send_flags = r->length <= c->max_inline ? IBV_SEND_INLINE : 0;
		if (++c->sent % (HDTX_WINDOW / 2) == 0) // A node whose card runs chains wakes only for these, to post more.
			wr->send_flags |= IBV_SEND_SOLICITED;
		return true;
	}
	if (cuts(&c->target, r) >= (uint64_t)(chain->end - chain->link))
		return false;
	for (uint32_t done = 0, length; done < r->length; done += length) {
		length = first_part(&c->target, r->remote + done, r->length - done);
		add_part(chain, r, done, length);
	}
	return true;
}

// Posts as one chain the requests that can go now, and returns how many they were.
// They are either the start of the backlog, or the rest of one batch.
static size_t post_chain(struct hdtx_conn *c, const struct hdtx_request *requests, size_t count, bool from_backlog)
{
	struct hdtx_endpoint *e = c->endpoint;
	struct chain chain = {
		.link = e->chain, .end = e->chain + min(c->depth - (c->posted - c->retired), MAX_CHAIN),
		.buffers = e->buffers, .buffer_count = e->buffer_count, .max_inline = c->max_inline, .target = c->target,
		.id = work_request_id(c->slot, 0, 0), .read_flags = c->atomic_unfenced && c->posted != c->retired ? IBV_SEND_FENCE : 0,
	};
	const struct hdtx_request *r = requests, *end = requests + count;
	while ((r = add_plain(&chain, r, end)) < end && chain.link < chain.end && chain.unsignalled_bytes < SIGNAL_BYTES && add_any(c, &chain, r))
		r++;
	size_t taken = r - requests;
	if (!taken)
		return 0;

	c->atomic_unfenced = chain.read_flags;
	c->posted += chain.link - e->chain;
	for (size_t i = 0; from_backlog && i < taken; i++)
		c->batches += requests[i].ends_batch;
	c->batches += !from_backlog && taken == count;
	struct ibv_send_wr *last = &chain.link[-1].wr, *next = last->next, *bad;
	last->wr_id = work_request_id(c->slot, c->posted, c->batches);
	last->send_flags |= IBV_SEND_SIGNALED;
	last->next = NULL;
	int error = ibv_post_send(c->qp, &e->chain->wr, &bad);
	last->next = next;
	if (error)
		fail(c, HDTX_FAILED_POST, error);
	return taken;
}

static size_t post_chains(struct hdtx_conn *c, const struct hdtx_request *requests, size_t count, bool from_backlog)
{
	size_t taken = 0, more = 1;
	while (taken < count && more && !c->failure)
		taken += more = post_chain(c, requests + taken, count - taken, from_backlog);
	return taken;
}

static bool make_backlog_room(struct hdtx_conn *c, size_t count)
{
	if (c->tail + count <= c->capacity)
		return true;
	size_t waiting = c->tail - c->head, wanted = 2 * waiting + count;
	if (c->head)
		memmove(c->backlog, c->backlog + c->head, waiting * sizeof *c->backlog);
	c->head = 0;
	c->tail = waiting;
	if (wanted <= c->capacity)
		return true;
	struct hdtx_request *grown = realloc(c->backlog, wanted * sizeof *grown);
	if (grown) {
		c->backlog = grown;
		c->capacity = wanted;
	}
	return grown;
}

void hdtx_post(struct hdtx_conn *c, const struct hdtx_request *batch, size_t count)
{
	size_t taken = c->head == c->tail ? post_chains(c, batch, count, false) : 0;
	if (taken == count || c->failure)
		return;
	if (!make_backlog_room(c, count - taken)) {
		fail(c, HDTX_FAILED_POST, ENOMEM);
		return;
	}
	for (; taken < count; taken++, c->tail++) {
		c->backlog[c->tail] = batch[taken];
		c->backlog[c->tail].ends_batch = taken == count - 1;
	}
}

static inline bool owes_acknowledgement(const struct hdtx_conn *c) { return c->reports - c->acknowledged >= HDTX_WINDOW / 2; }

static inline bool has_unposted(const struct hdtx_conn *c) { return c->head < c->tail || owes_acknowledgement(c); }

static void acknowledge_reports(struct hdtx_conn *c)
{
	struct ibv_send_wr wr = {
		.wr_id = work_request_id(c->slot, ++c->posted, c->batches),
		.opcode = IBV_WR_SEND_WITH_IMM,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = htonl(c->acknowledged = c->reports),
	}, *bad;
	int error = ibv_post_send(c->qp, &wr, &bad);
	if (error)
		fail(c, HDTX_FAILED_POST, error);
}

static void resume_posting(struct hdtx_conn *c)
{
	if (owes_acknowledgement(c) && c->posted - c->retired < c->depth)
		acknowledge_reports(c);
	c->head += post_chains(c, c->backlog + c->head, c->tail - c->head, true);
	if (c->head < c->tail)
		return;
	c->head = c->tail = 0;
	if (c->capacity > KEPT_BACKLOG) {
		free(c->backlog);
		c->backlog = NULL;
		c->capacity = 0;
	}
}

// ---- Polling ----

static int expect_report(struct hdtx_conn *c)
{
	struct ibv_recv_wr wr = {.wr_id = work_request_id(c->slot, 0, 0)}, *bad;
	return ibv_post_recv(c->qp, &wr, &bad);
}

static void take_report(struct hdtx_conn *c, const struct ibv_wc *wc)
{
	uint32_t report = ntohl(wc->imm_data);
	uint64_t answered = c->answered + (((report >> HDTX_DELIVERED_BITS) - c->answered) & MAX_UNANSWERED);
	uint64_t delivered = c->delivered + (uint8_t)(report - c->delivered);
	if (!(wc->wc_flags & IBV_WC_WITH_IMM) || answered > c->sent || delivered > c->sent) {
		fail(c, HDTX_FAILED_REPORT, 0);
		return;
	}
	c->answered = answered;
	c->delivered = delivered;
	c->reports++;
	int error = expect_report(c);
	if (error)
		fail(c, HDTX_FAILED_POST, error);
}

static inline void take_completion(struct hdtx_conn *c, const struct ibv_wc *wc)
{
	if (wc->status != IBV_WC_SUCCESS) {
		// Receives may be flushed before the request that broke the queue pair is reported.
		if (c->failure == HDTX_FAILED_COMPLETION && c->cause == IBV_WC_WR_FLUSH_ERR)
			c->cause = wc->status;
		fail(c, HDTX_FAILED_COMPLETION, wc->status);
	} else if (wc->opcode & IBV_WC_RECV) {
		take_report(c, wc);
	} else {
		c->retired += (uint16_t)((wc->wr_id >> 16) - c->retired);
		c->completed += (uint16_t)(wc->wr_id - c->completed);
	}
}

static int fetch_completions(struct hdtx_endpoint *e, int held)
{
	int count = ibv_poll_cq(e->cq.cq, MAX_POLL - held, e->wc + held);
	if (count >= 0)
		return held + count;
	for (uint32_t slot = 0; slot < e->conn_count; slot++)
		if (e->conns[slot])
			fail(e->conns[slot], HDTX_FAILED_COMPLETION, IBV_WC_FATAL_ERR);
	return held;
}

bool hdtx_poll(struct hdtx_endpoint *e)
{
	int count;
	do {
		count = e->held == MAX_POLL ? MAX_POLL : fetch_completions(e, e->held);
		e->held = 0;
		bool unposted = false;
		for (int i = 0; i < count; i++) {
			struct hdtx_conn *c = e->conns[e->wc[i].wr_id >> 32];
			if (c) {
				take_completion(c, &e->wc[i]);
				unposted |= has_unposted(c);
			}
		}
		for (int i = 0; unposted && i < count; i++) {
			struct hdtx_conn *c = e->conns[e->wc[i].wr_id >> 32];
			if (c && has_unposted(c))
				resume_posting(c);
		}
	} while (count == MAX_POLL);
	bool failed = e->failure_unreported;
	e->failure_unreported = false;
	return failed;
}

static bool has_news(struct hdtx_endpoint *e)
{
	if (!e->held)
		e->held = fetch_completions(e, 0);
	return e->held || e->failure_unreported;
}

bool hdtx_prepare_sleep(struct hdtx_endpoint *e)
{
	if (has_news(e))
		return true;
	hdtx_arm_cq(&e->cq);
	return has_news(e); // a completion from before the arming raises no event
}

// ---- Set-up ----

struct hdtx_endpoint *hdtx_create_endpoint(struct hdtx_cq cq)
{
	struct hdtx_endpoint *e = calloc(1, sizeof *e);
	if (!e)
		return NULL;
	e->cq = cq;
	for (int i = 0; i < MAX_CHAIN; i++)
		e->chain[i].wr = (struct ibv_send_wr){
			.next = i + 1 < MAX_CHAIN ? &e->chain[i + 1].wr : NULL, .sg_list = &e->chain[i].sge, .num_sge = 1};
	return e;
}

void hdtx_destroy_endpoint(struct hdtx_endpoint *e)
{
	free(e->buffers);
	free(e->conns);
	free(e);
}

int hdtx_set_buffer(struct hdtx_endpoint *e, uint32_t id, uintptr_t address, uint32_t size, uint32_t lkey)
{
	if (id >= e->buffer_count) {
		struct buffer *grown = realloc(e->buffers, ((size_t)id + 1) * sizeof *grown);
		if (!grown)
			return ENOMEM;
		e->buffers = grown;
		while (e->buffer_count <= id)
			grown[e->buffer_count++] = (struct buffer){0};
	}
	e->buffers[id] = (struct buffer){address, size, lkey};
	return 0;
}

int hdtx_create_conn(struct hdtx_endpoint *e, struct rdma_cm_id *id, struct ibv_pd *pd, uint32_t depth,
		     struct hdtx_conn **out)
{
	struct hdtx_conn **grown = realloc(e->conns, ((size_t)e->conn_count + 1) * sizeof *grown);
	if (!grown)
		return ENOMEM;
	e->conns = grown;
	struct hdtx_conn *c = malloc(sizeof *c);
	if (!c)
		return ENOMEM;
	*c = (struct hdtx_conn){.endpoint = e, .slot = e->conn_count, .depth = depth};
	e->conns[e->conn_count++] = c;
	int error = hdtx_create_qp(id, pd, e->cq.cq, depth, HDTX_WINDOW, &c->max_inline);
	c->qp = id->qp;
	for (int i = 0; i < HDTX_WINDOW && !error; i++)
		error = expect_report(c);
	if (error)
		hdtx_destroy_conn(c);
	else
		*out = c;
	return error;
}

void hdtx_destroy_conn(struct hdtx_conn *c)
{
	c->endpoint->conns[c->slot] = NULL;
	free(c->target.keys);
	free(c->backlog);
	free(c);
}

int hdtx_set_target(struct hdtx_conn *c, struct hdtx_target target, const uint32_t *keys, size_t count)
{
	if (!(target.keys = malloc(count * sizeof *keys)))
		return ENOMEM;
	memcpy(target.keys, keys, count * sizeof *keys);
	free(c->target.keys);
	c->target = target;
	return 0;
}
#endif
