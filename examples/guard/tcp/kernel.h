/* Answers requests over TCP at sk_skb, for any protocol. server.c is the other half.
 *
 * A reply is the request's own packet, rewritten and redirected to its socket. But TCP then advances
 * its read position by the length of the reply, and falls silent for good if that passes what it has
 * received. So replies shorter than their requests earn credit, and longer ones spend it. Without
 * enough, the packet shrinks to a pointer to the reply, which earns some. That goes through a pair of
 * Unix sockets, the relay, and comes out as a packet that may grow.
 *
 * Whatever cannot be done here is done by lending the connection to user space.
 */
#pragma once

#include "connection.h"

/* Answers whole requests and takes them off `requests`. Returns false at one for user space. */
static bool answer_stream(struct text *requests, struct buffer *replies);

/* Credit must stay far from 2 GiB, where TCP takes it for a debt. */
#define MOST_CREDIT (1 << 18)
/* The kernel queues replies without limit, so a client that is this far behind goes to user space. */
#define MOST_UNACKNOWLEDGED 32768

/* Only such programs may read a tcp_sock. */
char LICENSE[] SEC("license") = "Dual MIT/GPL";

struct tcp_sock {
	__u64 bytes_acked;
	__u32 snd_una, write_seq;
} __attribute__((preserve_access_index));

/* The clients' sockets, and the address of each one's `struct connection`, by cookie. */
struct {
	__uint(type, BPF_MAP_TYPE_SOCKHASH);
	__uint(max_entries, MOST_CONNECTIONS);
	__type(key, __u64);
	__type(value, __u32);
} sockets SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MOST_CONNECTIONS);
	__type(key, __u64);
	__type(value, __u64);
} connections SEC(".maps");

/* The near end of each relay, and then the far ends. */
struct {
	__uint(type, BPF_MAP_TYPE_SOCKMAP);
	__uint(max_entries, 2 * RELAYS);
	__type(key, __u32);
	__type(value, __u32);
} relays SEC(".maps");

/* The descriptors of connections that need user space. Each has few under way, so this never fills. */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 64 * MOST_CONNECTIONS);
} calls SEC(".maps");

static void call_user_space(struct connection *connection)
{
	__u32 descriptor = connection->descriptor;

	bpf_ringbuf_output(&calls, &descriptor, sizeof(descriptor), 0);
}

/* User space goes on with the inbox, the unsent replies, and the last `unread` bytes received. */
static void lend(struct connection *connection, __u64 unread)
{
	connection->passed_from = connection->received - unread;
	__sync_fetch_and_add(&connection->received, LENT);
	call_user_space(connection);
}

/* A helper's length is for the verifier to check. Without the barriers, clang would test only a copy. */
static __always_inline bool is_packet_length(__u64 *length)
{
	barrier_var(*length);
	if (*length > PARCEL_BYTES)
		return false;
	barrier_var(*length);
	return *length > 0;
}

/* Adds the packet to the start of a request that earlier ones left, if both fit. */
static __noinline struct inbox *receive(struct __sk_buff *skb, struct connection *connection)
{
	struct inbox *inbox = connection->inbox;
	__u64 length = skb->len;

	if (!inbox) {
		inbox = connection->inbox = heap_malloc(sizeof(*inbox));
		if (!inbox)
			return NULL;
		inbox->unread = (struct text){ inbox->bytes, 0 };
	}
	if (inbox->unread.length + length > PARCEL_BYTES)
		return NULL;
	if (inbox->unread.start != inbox->bytes)
		inbox->unread.start = memmove(inbox->bytes, inbox->unread.start, inbox->unread.length);
	if (!is_packet_length(&length) || bpf_skb_load_bytes(skb, 0, inbox->bytes + inbox->unread.length, length))
		return NULL;
	inbox->unread.length += length;
	return inbox;
}

static bool rewrite(struct __sk_buff *skb, struct parcel *parcel)
{
	__u64 length = parcel->replies.length;

	return is_packet_length(&length) && !bpf_skb_change_tail(skb, length, 0) &&
	       !bpf_skb_store_bytes(skb, 0, parcel->bytes, length, 0);
}

/* Redirects the packet, as the replies or as a pointer to them. Returns false if it cannot. */
static __noinline bool send_parcel(struct __sk_buff *skb, struct connection *connection, struct parcel *parcel)
{
	struct bpf_sock *socket = skb->sk;
	struct tcp_sock *tcp = socket ? bpf_skc_to_tcp_sock(socket) : NULL;
	__u32 credit = connection->credit + skb->len, length = parcel->replies.length, unacknowledged;
	__u64 cookie = parcel->cookie, address = (__u64)parcel;
	bool is_sent;

	if (!tcp)
		return false;
	unacknowledged = connection->replied - (__u32)tcp->bytes_acked;
	if (unacknowledged > MOST_UNACKNOWLEDGED)
		return false;
	/* The socket has every earlier reply, so this one can overtake none. */
	if (unacknowledged == tcp->write_seq - tcp->snd_una)
		connection->is_relaying = false;

	if (!connection->is_relaying && length <= credit && credit <= MOST_CREDIT) {
		is_sent = rewrite(skb, parcel) && bpf_sk_redirect_hash(skb, &sockets, &cookie, 0) == SK_PASS;
		if (is_sent)
			heap_free(parcel);
	} else {
		/* Padding spends what is too much. */
		__u32 padded = credit > MOST_CREDIT ? PARCEL_BYTES : sizeof(address);

		connection->is_relaying = true;
		is_sent = padded <= credit && !bpf_skb_change_tail(skb, padded, 0) &&
			  !bpf_skb_store_bytes(skb, 0, &address, sizeof(address), 0) &&
			  bpf_sk_redirect_map(skb, &relays, connection->descriptor % RELAYS, 0) == SK_PASS;
	}
	connection->credit = credit - skb->len;
	if (is_sent)
		connection->replied += length;
	return is_sent;
}

SEC("sk_skb/stream_verdict")
int on_request(struct __sk_buff *skb)
{
	__u64 cookie = bpf_get_socket_cookie(skb), *address = bpf_map_lookup_elem(&connections, &cookie);
	struct connection *connection;
	struct parcel *parcel;
	struct inbox *inbox;
	int verdict = SK_DROP;
	bool is_ours;

	/* An empty packet is the client's FIN. Sent on, it would break the socket's queue. */
	if (!address || !skb->len)
		return SK_DROP;
	connection = heap_pointer(*address);
	if (__sync_fetch_and_add(&connection->received, skb->len) & LENT)
		return SK_PASS;

	parcel = heap_malloc(sizeof(*parcel));
	inbox = parcel ? receive(skb, connection) : NULL;
	if (!inbox) {
		heap_free(parcel);
		lend(connection, skb->len);
		return SK_PASS;
	}
	parcel->connection = connection;
	parcel->cookie = cookie;
	parcel->replies = (struct buffer){ .start = parcel->bytes, .capacity = PARCEL_BYTES };
	is_ours = answer_stream(&inbox->unread, &parcel->replies);
	if (!inbox->unread.length) {
		connection->inbox = NULL;
		heap_free(inbox);
	}

	if (is_ours && !parcel->replies.length) {
		heap_free(parcel);
	} else if (is_ours && send_parcel(skb, connection, parcel)) {
		verdict = SK_PASS;
	} else {
		connection->unsent = parcel;
		lend(connection, 0);
	}
	return verdict;
}

SEC("sk_skb/stream_verdict")
int on_relay(struct __sk_buff *skb)
{
	struct parcel *parcel;
	int verdict = SK_DROP;
	__u64 address, cookie;

	if (bpf_skb_load_bytes(skb, 0, &address, sizeof(address)))
		return SK_DROP;
	parcel = heap_pointer(address);
	cookie = parcel->cookie;
	if (parcel->connection->broken != cookie && rewrite(skb, parcel)) {
		verdict = bpf_sk_redirect_hash(skb, &sockets, &cookie, 0);
	} else {
		/* The kernel is out of memory. The client must not take the next reply for this one. */
		parcel->connection->broken = cookie;
		call_user_space(parcel->connection);
	}
	heap_free(parcel);
	return verdict;
}
