/* A cache that answers memcached's get, set and delete: over UDP at XDP, and over TCP at sk_skb.
 *
 * User space keeps the clock and frees what has expired. memcached/server.c does that, and serves
 * TCP beside the kernel. expiry.rs does it for a loader in Rust that wants only UDP.
 */
#include "memcached/commands.h"
#include "request.h"
#include "tcp/kernel.h"

HEAP(64 << 20);

/* Over UDP, a request and its reply each fit one datagram. */
#define LONGEST_TEXT 1400

const volatile __u16 port = 11211;

struct datagram {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct udphdr udp;
	__be16 request_id, sequence, datagrams, reserved;
} __attribute__((packed));

struct exchange {
	struct call call;
	struct text requests;
	struct buffer replies;
	char asked[LONGEST_TEXT + 1], answered[LONGEST_TEXT];
};

/* Turns the request round, with `text` in place of its own. */
static int send(struct xdp_md *ctx, const char *text, __u64 length)
{
	long growth = sizeof(struct datagram) + length - bpf_xdp_get_buff_len(ctx);
	struct datagram header;
	__u32 sum;

	if (length < 1 || length > LONGEST_TEXT || bpf_xdp_load_bytes(ctx, 0, &header, sizeof(header)))
		return XDP_DROP;
	/* A veth leaves no room after a packet, but some before it. */
	if (bpf_xdp_adjust_tail(ctx, growth) && bpf_xdp_adjust_head(ctx, -growth))
		return XDP_DROP;
	for (int i = 0; i < ETH_ALEN; i++)
		SWAP(header.ethernet.h_source[i], header.ethernet.h_dest[i]);
	SWAP(header.ip.saddr, header.ip.daddr);
	SWAP(header.udp.source, header.udp.dest);
	header.udp.len = bpf_htons(sizeof(header) - offsetof(struct datagram, udp) + length);
	header.udp.check = 0;
	header.ip.tot_len = bpf_htons(sizeof(header) - offsetof(struct datagram, ip) + length);
	header.ip.check = 0;
	sum = bpf_csum_diff(NULL, 0, (void *)&header + ETH_HLEN, sizeof(header.ip), 0);
	sum = (sum & 0xffff) + (sum >> 16);
	header.ip.check = ~(sum + (sum >> 16));
	if (bpf_xdp_store_bytes(ctx, 0, &header, sizeof(header)) ||
	    bpf_xdp_store_bytes(ctx, sizeof(header), (void *)text, length))
		return XDP_DROP;
	return XDP_TX;
}

/* No user space stands behind UDP. */
static void answer_datagram(struct exchange *exchange)
{
	struct buffer *replies = &exchange->replies;
	enum outcome outcome;

	exchange->call.requests = &exchange->requests;
	exchange->call.replies = replies;
	outcome = answer_next(&exchange->call);
	if (outcome == PARTIAL)
		APPEND(replies, BAD_DATA);
	else if (outcome == UNKNOWN)
		APPEND(replies, "ERROR\r\n");
	else if (outcome == CHANGE_IS_STUCK)
		APPEND(replies, "SERVER_ERROR busy\r\n");
	else if (outcome == GET_IS_STUCK)
		/* A cache may always give a miss. */
		APPEND(replies, "END\r\n");
}

SEC("xdp")
int serve(struct xdp_md *ctx)
{
	struct datagram *header = (void *)(long)ctx->data;
	int verdict = XDP_DROP;
	struct exchange *exchange;
	__u64 length;

	if ((void *)(header + 1) > (void *)(long)ctx->data_end ||
	    header->ethernet.h_proto != bpf_htons(ETH_P_IP) || header->ip.ihl != 5 ||
	    header->ip.protocol != IPPROTO_UDP || header->udp.dest != bpf_htons(port))
		return XDP_PASS;
	length = bpf_ntohs(header->udp.len) - (sizeof(*header) - offsetof(struct datagram, udp));
	barrier_var(length);
	if (length < 1 || length > LONGEST_TEXT || header->datagrams != bpf_htons(1))
		return XDP_DROP;

	exchange = heap_malloc(sizeof(*exchange));
	if (exchange && !bpf_xdp_load_bytes(ctx, sizeof(*header), exchange->asked, length)) {
		/* The end of a datagram also ends a line. */
		exchange->asked[length] = '\n';
		exchange->requests = (struct text){ exchange->asked, length + 1 };
		exchange->replies = (struct buffer){ .start = exchange->answered, .capacity = LONGEST_TEXT };
		answer_datagram(exchange);
		verdict = send(ctx, exchange->answered, exchange->replies.length);
	}
	heap_free(exchange);
	return verdict;
}

static bool answer_stream(struct text *requests, struct buffer *replies)
{
	struct call *call = heap_malloc(sizeof(*call));
	enum outcome outcome;

	if (!call)
		return false;
	call->requests = requests;
	call->replies = replies;
	do
		outcome = answer_next(call);
	while (outcome == ANSWERED);
	heap_free(call);
	return outcome == PARTIAL;
}
