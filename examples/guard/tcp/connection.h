/* What the programs of kernel.h and the loader in server.c both know of a connection. */
#pragma once

#include "text.h"

#define MOST_CONNECTIONS 16384
#define RELAYS 4
/* bpf_skb_change_tail() makes a packet no longer than this, give or take a little. */
#define PARCEL_BYTES 16000

/* Replies on their way out. */
struct parcel {
	struct connection *connection;
	__u64 cookie;
	struct buffer replies;
	char bytes[PARCEL_BYTES];
};

/* Requests on their way in. */
struct inbox {
	struct text unread;
	char bytes[PARCEL_BYTES];
};

/* In `received`: user space serves the connection, and the kernel passes it every byte. */
#define LENT (1ULL << 63)

/* Whoever serves the connection owns this, except that the kernel always adds to `received`. */
struct connection {
	/* User space gives the connection back by clearing LENT, if it has read all of these bytes. */
	__u64 received;
	/* Where the bytes begin that user space has yet to read from the socket. */
	__u64 passed_from;
	/* Null, or what the kernel has read and not answered, and has answered and not sent. */
	struct inbox *inbox;
	struct parcel *unsent;
	/* The bytes of all replies, including those that have not reached the socket yet. */
	__u32 replied;
	__u32 descriptor;
	/* How far TCP's read position lags behind the bytes that it has received. */
	__u32 credit;
	/* Whether a reply may still be in the relay. */
	__u32 is_relaying;
	/* The socket's cookie once a reply could not be made. No later one may then be sent. */
	__u64 broken;
};
