/* A cache at XDP that answers get, set and delete in memcached's UDP protocol.
 *
 * A thread in user space keeps the clock and frees what has expired: see expiry.rs.
 * It may be preempted while it holds a bucket, so this program never waits for one.
 */
#include "request.h"

HEAP(64 << 20);

#define BUCKETS 16384
#define LONGEST_KEY 250
/* Requests and replies fit one datagram. */
#define LONGEST_TEXT 1400
/* A longer expiry is a Unix time. */
#define LONGEST_LIFETIME (30 * 24 * 3600)
#define LOCK_ATTEMPTS 512

const volatile __u16 port = 11211;

struct datagram {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct udphdr udp;
	__be16 request_id, sequence, datagrams, reserved;
} __attribute__((packed));

struct item {
	struct item *next;
	/* A Unix time, or zero for never. */
	__u64 expires;
	__u32 key_length, reply_length;
	/* The whole answer to a get: "VALUE key flags bytes\r\ndata\r\nEND\r\n". */
	char reply[];
};

struct bucket {
	heap_lock_t lock;
	struct item *first;
};

struct {
	__u64 now;
	struct bucket buckets[BUCKETS];
} cache;

struct text {
	char *start;
	__u64 length;
};

static void append(struct text *text, const char *more, __u64 length)
{
	/* Volatile, so that the compiler does not call memcpy(), which eBPF lacks. */
	volatile char *end = text->start + text->length;

	text->length += length;
	while (length--)
		*end++ = *more++;
}

#define APPEND(text, literal)                                                              \
	do {                                                                               \
		__builtin_memcpy((text)->start + (text)->length, literal, sizeof(literal) - 1); \
		(text)->length += sizeof(literal) - 1;                                     \
	} while (0)

#define IS(word, literal) \
	((word).length == sizeof(literal) - 1 && !__builtin_memcmp((word).start, literal, sizeof(literal) - 1))

/* Takes the next word off a line that ends in '\r'. */
static __always_inline struct text next_word(char **cursor)
{
	char *start = *cursor, *end;

	while (*start == ' ')
		start++;
	for (end = start; *end != ' ' && *end != '\r'; end++)
		;
	*cursor = end;
	return (struct text){ start, end - start };
}

/* Returns -1 unless the word is a number. */
static __noinline __s64 number(const char *digits, __u64 length)
{
	__s64 value = 0;

	if (!length || length > 10)
		return -1;
	for (const char *end = digits + length; digits < end; digits++) {
		if (*digits < '0' || *digits > '9')
			return -1;
		value = value * 10 + *digits - '0';
	}
	return value;
}

/* Returns the key's bucket, locked, or null if that stays busy. */
static __noinline struct bucket *lock_bucket(const char *key, __u64 length)
{
	struct bucket *bucket;
	__u64 hash = 0;

	while (length--)
		hash = hash * 33 + *key++;
	bucket = &cache.buckets[(mix(hash) >> 32) % BUCKETS];
	for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++)
		if (heap_trylock(&bucket->lock))
			return bucket;
	return NULL;
}

/* The link that leads to the key's item, or the null link that ends its chain. */
static __noinline struct item **link_to(struct bucket *bucket, const char *key, __u64 length)
{
	struct item **link;

	for (link = &bucket->first; *link; link = &(*link)->next) {
		const char *theirs = (*link)->reply + sizeof("VALUE");
		__u64 same = 0;

		if ((*link)->key_length != length)
			continue;
		while (same < length && theirs[same] == key[same])
			same++;
		if (same == length)
			break;
	}
	return link;
}

/* Turns the request round, with `text` in place of its own. */
static __noinline int send(struct xdp_md *ctx, const char *text, __u64 length)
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

#define SEND(ctx, literal) send(ctx, literal "\r\n", sizeof(literal) + 1)

/* A busy bucket counts as a miss, which a cache may always give. */
static int get(struct xdp_md *ctx, struct text key)
{
	struct bucket *bucket = lock_bucket(key.start, key.length);
	struct item *item;
	int verdict = XDP_DROP;

	if (bucket) {
		item = *link_to(bucket, key.start, key.length);
		if (item && (!item->expires || item->expires > cache.now))
			verdict = send(ctx, item->reply, item->reply_length);
		heap_unlock(&bucket->lock);
	}
	return verdict == XDP_TX ? XDP_TX : SEND(ctx, "END");
}

enum outcome { REPLACED, WAS_ABSENT, BUSY };

/* Makes `item` the key's, or removes the key if that is null. */
static __noinline enum outcome replace(const char *key, __u64 length, struct item *item)
{
	struct bucket *bucket = lock_bucket(key, length);
	struct item **link, *old, *rest;

	if (!bucket) {
		heap_free(item);
		return BUSY;
	}
	link = link_to(bucket, key, length);
	old = *link;
	rest = old ? old->next : NULL;
	if (item)
		item->next = rest;
	*link = item ? item : rest;
	heap_unlock(&bucket->lock);
	heap_free(old);
	return old ? REPLACED : WAS_ABSENT;
}

/* `cursor` stands before "flags expiry bytes [noreply]\r\ndata\r\n". */
static __noinline int set(struct xdp_md *ctx, char *key, __u64 key_length, char *cursor, char *end)
{
	struct text flags = next_word(&cursor), expiry = next_word(&cursor), size = next_word(&cursor);
	__u64 is_past = expiry.start[0] == '-', is_quiet = next_word(&cursor).length;
	__s64 lifetime = number(expiry.start + is_past, expiry.length - is_past);
	__s64 bytes = number(size.start, size.length);
	struct item *item;
	struct text reply;

	if (number(flags.start, flags.length) < 0 || lifetime < 0 || bytes < 0 || *cursor != '\r')
		return SEND(ctx, "CLIENT_ERROR bad command line format");
	if (end - cursor != bytes + 4)
		return SEND(ctx, "CLIENT_ERROR bad data chunk");
	reply.length = key_length + flags.length + size.length + bytes + sizeof("VALUE   \r\n\r\nEND\r\n") - 1;
	if (reply.length > LONGEST_TEXT)
		return SEND(ctx, "SERVER_ERROR object too large for cache");
	item = heap_malloc(sizeof(*item) + reply.length);
	if (!item)
		return SEND(ctx, "SERVER_ERROR out of memory storing object");

	item->expires = is_past ? 1 : lifetime + (lifetime && lifetime <= LONGEST_LIFETIME ? cache.now : 0);
	item->key_length = key_length;
	item->reply_length = reply.length;
	reply = (struct text){ item->reply, 0 };
	APPEND(&reply, "VALUE ");
	append(&reply, key, key_length);
	APPEND(&reply, " ");
	append(&reply, flags.start, flags.length);
	APPEND(&reply, " ");
	append(&reply, size.start, size.length);
	append(&reply, cursor, end - cursor);
	APPEND(&reply, "END\r\n");
	if (replace(key, key_length, item) == BUSY)
		return SEND(ctx, "SERVER_ERROR busy");
	return is_quiet ? XDP_DROP : SEND(ctx, "STORED");
}

static int answer(struct xdp_md *ctx, char *cursor, char *end)
{
	struct text command = next_word(&cursor), key = next_word(&cursor);
	enum outcome outcome;

	if (!key.length || key.length > LONGEST_KEY)
		return SEND(ctx, "ERROR");
	if (IS(command, "get"))
		return next_word(&cursor).length ? SEND(ctx, "SERVER_ERROR one key at a time") : get(ctx, key);
	if (IS(command, "set"))
		return set(ctx, key.start, key.length, cursor, end);
	if (!IS(command, "delete"))
		return SEND(ctx, "ERROR");
	outcome = replace(key.start, key.length, NULL);
	if (outcome == BUSY)
		return SEND(ctx, "SERVER_ERROR busy");
	if (next_word(&cursor).length)
		return XDP_DROP;
	return outcome == REPLACED ? SEND(ctx, "DELETED") : SEND(ctx, "NOT_FOUND");
}

SEC("xdp")
int serve(struct xdp_md *ctx)
{
	struct datagram *header = (void *)(long)ctx->data;
	int verdict = XDP_DROP;
	__u64 length;
	char *text;

	if ((void *)(header + 1) > (void *)(long)ctx->data_end ||
	    header->ethernet.h_proto != bpf_htons(ETH_P_IP) || header->ip.ihl != 5 ||
	    header->ip.protocol != IPPROTO_UDP || header->udp.dest != bpf_htons(port))
		return XDP_PASS;
	length = bpf_ntohs(header->udp.len) - (sizeof(*header) - offsetof(struct datagram, udp));
	barrier_var(length);
	if (length < 1 || length > LONGEST_TEXT || header->datagrams != bpf_htons(1))
		return XDP_DROP;

	/* In the heap, the text can be parsed with no check of bounds but its sentinel. */
	text = heap_malloc(length + 1);
	if (text && !bpf_xdp_load_bytes(ctx, sizeof(*header), text, length)) {
		text[length] = '\r';
		verdict = answer(ctx, text, text + length);
	}
	heap_free(text);
	return verdict;
}
