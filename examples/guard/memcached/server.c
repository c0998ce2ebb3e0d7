/* The user-space half of memcached.c. It keeps the clock, frees what has expired, and answers over TCP
 * what the kernel leaves: large values, long pipelines, busy buckets and other commands.
 */
#include <linux/if_link.h>
#include <net/if.h>
#include <time.h>

#include <bpf/bpf.h>
#include <bpf/libbpf.h>

#include "commands.h"

#define LONGEST_LINE (1 << 20)

/* Where to answer datagrams, or null. */
static const char *device;

static void remove_items(bool only_expired)
{
	for (struct bucket *bucket = cache->buckets; bucket < cache->buckets + BUCKETS; bucket++) {
		if (!__atomic_load_n(&bucket->first, __ATOMIC_RELAXED))
			continue;
		wait_for_lock(&bucket->lock);
		for (struct item **link = &bucket->first, *item; (item = *link);) {
			if (only_expired && is_live(item)) {
				link = &item->next;
			} else {
				*link = item->next;
				heap_free(item);
			}
		}
		heap_unlock(&bucket->lock);
	}
}

/* How many bytes follow the line of a command that stores, but is not set. They are no commands. */
static __u64 length_of_data(struct call *call)
{
	struct text command = call->command;

	if (!IS(command, "add") && !IS(command, "replace") && !IS(command, "append") && !IS(command, "prepend") &&
	    !IS(command, "cas"))
		return 0;
	return number(&call->size) < 0 ? 0 : number(&call->size) + 2;
}

/* Returns false if the request is not whole. */
static bool answer_other(struct session *session, struct call *call)
{
	__u64 data = length_of_data(call);

	if (call->rest.length < data)
		return false;
	skip(&call->rest, data);
	if (IS(call->command, "quit")) {
		session->is_over = true;
	} else if (IS(call->command, "version")) {
		/* Clients choose their commands by this number. */
		APPEND(&session->replies, "VERSION 1.6.0\r\n");
	} else if (IS(call->command, "flush_all") && (!call->key.length || IS(call->key, "noreply"))) {
		remove_items(false);
		if (!call->key.length)
			APPEND(&session->replies, "OK\r\n");
	} else {
		APPEND(&session->replies, "ERROR\r\n");
	}
	return true;
}

static void answer(struct session *session, struct text *requests)
{
	while (requests->length && !session->is_over) {
		struct call call = { requests, &session->replies };
		enum outcome outcome = answer_next(&call);

		if (outcome == UNKNOWN && answer_other(session, &call))
			*requests = call.rest;
		else if (outcome != ANSWERED)
			break;
	}
	if (requests->length > LONGEST_LINE && !memchr(requests->start, '\n', LONGEST_LINE))
		session->is_over = true;
}

static void tick(void)
{
	__u64 now = time(NULL);

	if (now != cache->now) {
		cache->now = now;
		remove_items(true);
	}
}

static void start(struct bpf_object *object)
{
	struct bpf_program *program = bpf_object__find_program_by_name(object, "serve");
	int index = device ? if_nametoindex(device) : 0;
	/* Generic XDP works on every device. */
	LIBBPF_OPTS(bpf_link_create_opts, options, .flags = XDP_FLAGS_SKB_MODE);

	cache = find_variable("cache");
	tick();
	if (device && (!index || !program || bpf_link_create(bpf_program__fd(program), index, BPF_XDP, &options) < 0))
		err(1, "cannot attach to %s", device);
}

int main(int count, char **arguments)
{
	static const struct protocol memcached = { 11211, " [--xdp DEVICE]", start, answer, NULL, tick };

	if (count > 2 && !strcmp(arguments[count - 2], "--xdp")) {
		device = arguments[count - 1];
		count -= 2;
	}
	return run_server(&memcached, count, arguments);
}
