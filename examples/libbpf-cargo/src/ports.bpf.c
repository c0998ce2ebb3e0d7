/* Drops and counts the UDP datagrams for one port. */
#include <linux/bpf.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

/* Ethernet, IPv4 without options, and the start of UDP. */
struct datagram {
	__u8 addresses[12];
	__be16 ether_type;
	__u8 ip_start[9], protocol, ip_end[10];
	__be16 source_port, destination_port;
} __attribute__((packed));

const volatile __u16 closed_port = 23;
__u64 dropped;

SEC("xdp") int filter(struct xdp_md *ctx)
{
	struct datagram *datagram = (void *)(long)ctx->data;

	if ((void *)(datagram + 1) > (void *)(long)ctx->data_end)
		return XDP_PASS;
	if (datagram->ether_type != bpf_htons(0x0800) || datagram->protocol != 17 ||
	    bpf_ntohs(datagram->destination_port) != closed_port)
		return XDP_PASS;
	__sync_fetch_and_add(&dropped, 1);
	return XDP_DROP;
}
