/* Runs a batch of one operation on the store in the file STORE, in the kernel or natively. */
#include STORE

struct batch {
	/* The keys are numbered from 0 to `last`, which is one less than a power of two. */
	__u64 operation, first, count, last;
	/* Depends on every result, and must be the same on both sides. */
	__u64 checksum;
};

#define EACH_KEY(stride, statement)                                  \
	for (__u64 i = batch->first, end = i + batch->count, last = batch->last; i < end; i++) { \
		__u64 key = mix(i * stride & last); \
		statement;                                           \
	}

static __always_inline void run_batch(struct batch *batch)
{
	__u64 sum = 0, value = 0;

	if (batch->operation == GET)
		EACH_KEY(40503, sum += get(key, &value) + value)
	else if (batch->operation == PUT)
		EACH_KEY(1, sum += put(key, i))
	else
		EACH_KEY(25173, sum += erase(key))
	batch->checksum = sum;
}

#ifdef __bpf__
SEC("xdp")
int bench(struct xdp_md *ctx)
{
	struct batch *batch = (void *)(long)ctx->data;

	if ((void *)(batch + 1) > (void *)(long)ctx->data_end)
		return XDP_ABORTED;
	run_batch(batch);
	return XDP_TX;
}
#else
#include <sched.h>
#include <time.h>
#include <unistd.h>

static __u64 now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

/* Answers each batch on standard input with its checksum and its nanoseconds. */
int main(void)
{
	struct batch batch;

	/* Nothing preempts the kernel's side either. */
	if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 1 }))
		return 1;
	while (read(0, &batch, sizeof(batch)) == sizeof(batch)) {
		__u64 start = now(), answer[2];

		run_batch(&batch);
		answer[1] = now() - start;
		answer[0] = batch.checksum;
		if (write(1, answer, sizeof(answer)) != sizeof(answer))
			return 1;
	}
	return 0;
}
#endif
