/* What libibverbs adds to the device: contexts, shared handles, domains, batches and waits. */
#include "../asleep.h"
#include "fixture/fixture.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

static int close_context(void *context)
{
	return ibv_close_device(context);
}

static int free_pd(void *domain)
{
	return ibv_dealloc_pd(domain);
}

static int free_td(void *domain)
{
	return ibv_dealloc_td(domain);
}

static void fail_a_write_at_b(void)
{
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .rkey = ~b->rkey);
	failed(a, 0, IBV_WC_REM_ACCESS_ERR);
}

TEST(event_goes_to_the_context_of_its_object)
{
	struct ibv_context *other = own(ibv_open_device(device->device), close_context);
	pair();
	fail_a_write_at_b();
	raised(IBV_EVENT_QP_ACCESS_ERR, b->qp);
	assert_false(readable(other->async_fd, 0));
}

TEST(closing_a_context_takes_what_was_left_in_it)
{
	static char memory[64];
	struct ibv_context *other = ibv_open_device(device->device);
	struct ibv_pd *domain = ibv_alloc_pd(other);
	struct ibv_cq *cq = ibv_create_cq(other, 4, NULL, NULL, 0);
	struct ibv_mr *mr = ibv_reg_mr(domain, memory, sizeof(memory), ALL_RIGHTS);
	struct ibv_qp *qp = ibv_create_qp(domain, &(struct ibv_qp_init_attr){.send_cq = cq,
									     .recv_cq = cq,
									     .cap = {1, 1, 1, 1, 0},
									     .qp_type = IBV_QPT_RC});
	assert_true(mr && qp && ibv_alloc_mw(domain, IBV_MW_TYPE_1));

	a = make_end();
	struct end left = {.shape = a->shape, .qp = qp, .number = qp->qp_num, .rkey = mr->rkey};
	left.memory = (uint8_t *)memory;
	left.peer = a;
	move_to(&left, IBV_QPS_INIT);
	join(a, &left);
	post(a, IBV_WR_RDMA_WRITE, .length = 8);
	done(a, 0);
	assert_int_equal(ibv_close_device(other), 0);
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
	failed(a, 1, IBV_WC_RETRY_EXC_ERR);
}

TEST(child_may_build_on_an_inherited_context_and_domain)
{
	pair();
	if (fork_child()) {
		check(try_post(a, IBV_WR_SEND, .length = 1) == EBADF,
		      "the parent's queue pair took it");
		disown_all();
		pair();
		carries(a);
		destroy_all();
		_exit(ibv_dealloc_pd(pd) || ibv_close_device(device));
	}
	child_succeeds();
	carries(a);
}

TEST(parent_domain_shares_its_keys_and_holds_its_parts)
{
	struct ibv_td *td = own(ibv_alloc_td(device, &(struct ibv_td_init_attr){0}), free_td);
	struct ibv_parent_domain_init_attr attr = {.pd = make_pd(), .td = td};
	struct ibv_pd *parent = own(ibv_alloc_parent_domain(device, &attr), free_pd);
	assert_int_equal(ibv_dealloc_td(td), EBUSY);
	assert_int_equal(ibv_dealloc_pd(attr.pd), EBUSY);
	pair(.pd = parent);
	assert_int_equal(ibv_dealloc_pd(parent), EBUSY);
	post(a, IBV_WR_RDMA_WRITE, .length = 8,
	     .rkey = make_mr(attr.pd, b->memory, 8, ALL_RIGHTS)->rkey);
	done(a, 0);
	landed(b, 0, a, 0, 8);
}

static struct ibv_xrcd *open_xrcd(FILE *file, int flags)
{
	struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
					  fileno(file), flags};
	return ibv_open_xrcd(device, &attr);
}

static struct ibv_qp *open_qp(struct ibv_xrcd *xrcd, uint32_t number)
{
	struct ibv_qp_open_attr attr = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD |
						     IBV_QP_OPEN_ATTR_TYPE,
					.qp_num = number,
					.xrcd = xrcd,
					.qp_type = IBV_QPT_XRC_RECV};
	return ibv_open_qp(device, &attr);
}

TEST(xrc_receiver_lasts_until_its_last_opener_goes)
{
	FILE *file = tmpfile();
	assert_null(open_xrcd(file, 0));
	struct ibv_xrcd *first = open_xrcd(file, O_CREAT), *second = open_xrcd(file, 0);
	assert_null(open_xrcd(file, O_CREAT | O_EXCL));
	fclose(file);

	b = make_end(.type = IBV_QPT_XRC_RECV, .xrcd = first);
	assert_null(open_qp(make_xrcd(), b->number));
	struct ibv_qp *opened = open_qp(second, b->number);
	assert_non_null(opened);
	destroy_qp(b);
	assert_int_equal(ibv_close_xrcd(first), 0);
	assert_int_equal(ibv_close_xrcd(second), EBUSY);
	assert_int_equal(state_of(&(struct end){.qp = opened}), IBV_QPS_INIT);
	assert_int_equal(ibv_destroy_qp(opened), 0);
	assert_null(open_qp(second, b->number));
	assert_int_equal(ibv_close_xrcd(second), 0);
}

static int write_batch(int count, size_t last_length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);
	ibv_wr_start(qp);
	for (int i = 1; i <= count; i++) {
		qp->wr_flags = 0;
		ibv_wr_rdma_write(qp, b->rkey, (uintptr_t)b->memory);
		ibv_wr_set_inline_data(qp, a->memory, i == count ? last_length : 8);
	}
	return ibv_wr_complete(qp);
}

TEST(refused_batch_posts_nothing)
{
	pair(.send_ops = IBV_QP_EX_WITH_RDMA_WRITE, .depth = 4);
	assert_int_equal(write_batch(5, 8), ENOMEM);
	assert_int_equal(write_batch(2, 60000), EINVAL);
	post(a, IBV_WR_RDMA_WRITE, .unsignalled = true);
	post(a, IBV_WR_RDMA_WRITE, .unsignalled = true);
	assert_int_equal(write_batch(3, 8), ENOMEM);
	post(a, IBV_WR_RDMA_WRITE, .id = 1);
	done(a, 1);
	untouched(b);
}

TEST(long_lists_are_posted_and_polled_whole)
{
	enum { DEPTH = 256 };
	struct ibv_send_wr list[DEPTH + 1], *bad;
	struct ibv_wc wc[DEPTH];
	pair(.depth = DEPTH, .signal_all = true);
	for (int i = 0; i <= DEPTH; i++)
		list[i] = (struct ibv_send_wr){.wr_id = i, .next = i < DEPTH ? &list[i + 1] : NULL};
	list[200].opcode = IBV_WR_TSO;
	assert_int_equal(ibv_post_send(a->qp, list, &bad), EINVAL);
	assert_ptr_equal(bad, &list[200]);

	int count = 0;
	for (uint64_t start = now_ms(); count < 200 && patient(start);)
		count += ibv_poll_cq(a->send_cq, DEPTH - count, wc + count);
	assert_int_equal(count, 200);
	for (int i = 0; i < count; i++)
		assert_int_equal(wc[i].wr_id, i);
}

static void ignore(int signal)
{
	(void)signal;
}

static void *take_notification(void *result)
{
	void *context;
	return ibv_get_cq_event(b->channel, result, &context) ? NULL : result;
}

static void *take_event(void *result)
{
	return ibv_get_async_event(device, result) ? NULL : result;
}

TEST(restarting_signal_does_not_end_a_wait)
{
	struct ibv_cq *cq;
	struct ibv_async_event event;
	pthread_t threads[2];
	void *results[2];
	pair(.channel = true);
	receive(b, .length = 8);
	assert_int_equal(ibv_req_notify_cq(b->receive_cq, 0), 0);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
	pthread_create(&threads[0], NULL, take_notification, &cq);
	pthread_create(&threads[1], NULL, take_event, &event);
	for (int i = 0; i < 40; i++) {
		pthread_kill(threads[i % 2], SIGUSR1);
		usleep(500);
	}
	fail_a_write_at_b();
	for (int i = 0; i < 2; i++)
		pthread_join(threads[i], &results[i]);
	assert_true(results[0] && results[1]);
	ibv_ack_cq_events(cq, 1);
	ibv_ack_async_event(&event);
}

TEST(waiting_thread_may_be_cancelled)
{
	struct ibv_async_event unused;
	void *(*waits[])(void *) = {take_notification, take_event};
	pair(.channel = true);
	for (size_t i = 0; i < COUNT(waits); i++) {
		pthread_t thread;
		void *result;
		pthread_create(&thread, NULL, waits[i], &unused);
		usleep(2000);
		pthread_cancel(thread);
		pthread_join(thread, &result);
		assert_ptr_equal(result, PTHREAD_CANCELED);
	}
	fail_a_write_at_b();
	raised(IBV_EVENT_QP_ACCESS_ERR, b->qp);
}

static atomic_int waiter;

static void *wait_on_channel(void *channel)
{
	struct ibv_cq *cq;
	void *context;
	waiter = gettid();
	ibv_get_cq_event(channel, &cq, &context);
	return NULL;
}

static void *wait_on_context(void *context)
{
	waiter = gettid();
	ibv_get_async_event(context, &(struct ibv_async_event){0});
	return NULL;
}

static pthread_t start_waiter(void *(*wait)(void *), void *object)
{
	pthread_t thread;
	waiter = 0;
	pthread_create(&thread, NULL, wait, object);
	check(falls_asleep(&waiter), "the thread does not wait");
	return thread;
}

static void end_wait(pthread_t thread)
{
#ifdef __SANITIZE_THREAD__ /* It stops following a thread that is cancelled in sem_wait(). */
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL);
	pthread_kill(thread, SIGUSR1);
#else
	pthread_cancel(thread);
#endif
	pthread_join(thread, NULL);
}

/* A wait that ends writes to what it waited on. Had that been freed, one of the blocks would be it. */
TEST(wait_may_outlast_its_channel_or_context)
{
	struct ibv_context *other = ibv_open_device(device->device);
	struct ibv_comp_channel *channel = ibv_create_comp_channel(other);
	int fd = channel->fd;
	pthread_t threads[] = {start_waiter(wait_on_channel, channel),
			       start_waiter(wait_on_context, other)};
	assert_int_equal(ibv_destroy_comp_channel(channel), 0);
	assert_int_equal(ibv_close_device(other), 0);
	enum { STEP = 16, SIZES = 128 };
	static const char zeros[STEP * SIZES];
	char *blocks[SIZES];
	for (size_t i = 0; i < SIZES; i++)
		explicit_bzero(blocks[i] = malloc(STEP * i + 8), STEP * i + 8);
	for (size_t i = 0; i < COUNT(threads); i++)
		end_wait(threads[i]);
	for (size_t i = 0; i < SIZES; i++) {
		assert_memory_equal(blocks[i], zeros, STEP * i + 8);
		free(blocks[i]);
	}
	assert_int_equal(fcntl(fd, F_GETFD), -1);
}

TEST(device_memory_is_limited_and_comes_back)
{
	struct ibv_device_attr_ex attr;
	assert_int_equal(ibv_query_device_ex(device, NULL, &attr), 0);
	for (int round = 0; round < 2; round++) {
		struct ibv_dm *all =
			ibv_alloc_dm(device, &(struct ibv_alloc_dm_attr){.length = attr.max_dm_size});
		assert_non_null(all);
		assert_null(ibv_alloc_dm(device, &(struct ibv_alloc_dm_attr){.length = 4}));
		assert_int_equal(errno, ENOMEM);
		struct ibv_mr *mr = ibv_reg_dm_mr(pd, all, 0, 8, IBV_ACCESS_ZERO_BASED);
		assert_int_equal(ibv_free_dm(all), EBUSY);
		assert_int_equal(ibv_dereg_mr(mr), 0);
		assert_int_equal(ibv_free_dm(all), 0);
	}
}

/* The installed header may be older than these calls. */
TEST(buffer_is_registered_within_its_bounds)
{
	void *(*allocate)(struct ibv_pd *, size_t, void **) = dlsym(RTLD_DEFAULT, "ibv_alloc_buf");
	void (*release)(void *) = dlsym(RTLD_DEFAULT, "ibv_free_buf");
	struct ibv_mr *(*enrol)(struct ibv_pd *, void *, void *, size_t, int) =
		dlsym(RTLD_DEFAULT, "ibv_reg_buf_mr");
	void *buffer;
	char *bytes = allocate(pd, 100, &buffer);
	assert_null(enrol(pd, buffer, bytes + 1, 100, ALL_RIGHTS));
	assert_null(enrol(make_pd(), buffer, bytes, 100, ALL_RIGHTS));
	struct ibv_mr *mr = enrol(pd, buffer, bytes + 92, 8, ALL_RIGHTS);
	assert_non_null(mr);

	pair();
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .rkey = mr->rkey, .remote = ADDRESS(bytes + 92));
	done(a, 0);
	assert_memory_equal(bytes + 92, a->memory, 8);
	assert_int_equal(ibv_dereg_mr(mr), 0);
	release(buffer);
}

TEST(what_has_no_meaning_is_not_supported)
{
	struct ibv_cq *cq = make_cq(1, NULL);
	struct ibv_qp_init_attr raw = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RAW_PACKET};
	assert_true(!ibv_create_qp(pd, &raw) && errno == EOPNOTSUPP);
	errno = 0;
	assert_true(!ibv_reg_dmabuf_mr(pd, 0, 8, 0, 0, 0) && errno == EOPNOTSUPP);
	errno = 0;
	assert_true(!ibv_import_pd(device, pd->handle) && errno == EOPNOTSUPP);
	assert_int_equal(ibv_query_ece(make_end()->qp, &(struct ibv_ece){0}), EOPNOTSUPP);
}

MAIN(CASE(event_goes_to_the_context_of_its_object), CASE(closing_a_context_takes_what_was_left_in_it),
     CASE(child_may_build_on_an_inherited_context_and_domain),
     CASE(parent_domain_shares_its_keys_and_holds_its_parts),
     CASE(xrc_receiver_lasts_until_its_last_opener_goes), CASE(refused_batch_posts_nothing),
     CASE(long_lists_are_posted_and_polled_whole), CASE(restarting_signal_does_not_end_a_wait),
     CASE(waiting_thread_may_be_cancelled), CASE(wait_may_outlast_its_channel_or_context),
     CASE(device_memory_is_limited_and_comes_back), CASE(buffer_is_registered_within_its_bounds),
     CASE(what_has_no_meaning_is_not_supported))
