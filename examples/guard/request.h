/* The requests that the stores answer: 24 bytes in a UDP datagram over IPv4. */
#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>
#include <ebpf_opt/heap.h>

enum operation { GET, PUT, DELETE };
enum status { DONE, MISSING, FULL };

struct request {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct udphdr udp;
	__u32 operation;
	__u32 status;
	__u64 key;
	__u64 value;
} __attribute__((packed));

static __always_inline struct request *request_of(struct xdp_md *ctx)
{
	struct request *request = (void *)(long)ctx->data;

	if ((void *)(request + 1) > (void *)(long)ctx->data_end)
		return NULL;
	if (request->ethernet.h_proto != bpf_htons(ETH_P_IP) || request->ip.ihl != 5 ||
	    request->ip.protocol != IPPROTO_UDP)
		return NULL;
	return request;
}

#define SWAP(a, b)                   \
	do {                         \
		typeof(a) first = a; \
		a = b;               \
		b = first;           \
	} while (0)

/* Sends the request back to where it came from. */
static __always_inline int reply(struct request *request)
{
	for (int i = 0; i < ETH_ALEN; i++)
		SWAP(request->ethernet.h_source[i], request->ethernet.h_dest[i]);
	SWAP(request->ip.saddr, request->ip.daddr);
	SWAP(request->udp.source, request->udp.dest);
	request->udp.check = 0;
	return XDP_TX;
}

static __always_inline __u64 mix(__u64 key)
{
	return key * 0x9e3779b97f4a7c15;
}
