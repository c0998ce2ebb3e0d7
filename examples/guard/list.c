/* A store in a doubly linked list. It answers only on a port where a socket
 * listens, and holds that socket while it walks the list.
 */
#include "request.h"

HEAP(1 << 20);

struct item {
	struct item *next, *previous;
	__u64 key, value;
};

struct item *head;

static struct item *find(__u64 key)
{
	struct item *item = head;

	while (item && item->key != key)
		item = item->next;
	return item;
}

static enum status get(__u64 key, __u64 *value)
{
	struct item *item = find(key);

	if (!item)
		return MISSING;
	*value = item->value;
	return DONE;
}

static enum status put(__u64 key, __u64 value)
{
	struct item *item = find(key);

	if (!item) {
		item = heap_malloc(sizeof(*item));
		if (!item)
			return FULL;
		*item = (struct item){ .next = head, .key = key };
		if (head)
			head->previous = item;
		head = item;
	}
	item->value = value;
	return DONE;
}

static enum status erase(__u64 key)
{
	struct item *item = find(key);

	if (!item)
		return MISSING;
	if (item->next)
		item->next->previous = item->previous;
	if (item->previous)
		item->previous->next = item->next;
	else
		head = item->next;
	heap_free(item);
	return DONE;
}

#include "answer.h"

SEC("xdp")
int serve(struct xdp_md *ctx)
{
	struct request *request = request_of(ctx);
	struct bpf_sock_tuple tuple = {};
	struct bpf_sock *socket;

	if (!request)
		return XDP_PASS;
	tuple.ipv4.saddr = request->ip.saddr;
	tuple.ipv4.daddr = request->ip.daddr;
	tuple.ipv4.sport = request->udp.source;
	tuple.ipv4.dport = request->udp.dest;
	socket = bpf_sk_lookup_udp(ctx, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
	if (!socket)
		return XDP_DROP;

	answer(request);
	bpf_sk_release(socket);
	return reply(request);
}
