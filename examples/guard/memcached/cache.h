/* The cache's items, in buckets that each have a lock. For the kernel and user space alike. */
#pragma once

#include "../tcp/text.h"

#ifndef __bpf__
#include "../tcp/server.h"
#endif

#define BUCKETS 16384
#define LOCK_ATTEMPTS 512

struct item {
	struct item *next;
	/* A Unix time, or zero for never. */
	__u64 expires;
	__u32 key_length, reply_length;
	/* Its part of the answer to a get: "VALUE key flags bytes\r\ndata\r\n". */
	char reply[];
};

struct bucket {
	heap_lock_t lock;
	struct item *first;
};

struct cache {
	/* User space keeps this clock. */
	__u64 now;
	struct bucket buckets[BUCKETS];
};

SHARED(struct cache, cache);

static __always_inline bool is_live(const struct item *item)
{
	return item && (!item->expires || item->expires > cache->now);
}

/* Returns the key's bucket, locked. User space may be preempted while it holds one, so the kernel
 * gets null if that stays busy.
 */
static __noinline struct bucket *lock_bucket(const struct text *key)
{
	struct bucket *bucket;
	__u64 hash = 0;

	for (const char *next = key->start, *end = next + key->length; next < end; next++)
		hash = hash * 33 + (__u8)*next;
	bucket = &cache->buckets[(hash * 0x9e3779b97f4a7c15 >> 32) % BUCKETS];
#ifdef __bpf__
	for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++)
		if (heap_trylock(&bucket->lock))
			return bucket;
	return NULL;
#else
	wait_for_lock(&bucket->lock);
	return bucket;
#endif
}

/* The link that leads to the key's item, or the null link that ends its chain. */
static __noinline struct item **link_to(struct bucket *bucket, const struct text *key)
{
	struct item **link = &bucket->first;

	while (*link && ((*link)->key_length != key->length ||
			 memcmp((*link)->reply + sizeof("VALUE"), key->start, key->length)))
		link = &(*link)->next;
	return link;
}

enum change { REPLACED, WAS_ABSENT, WAS_BUSY };

/* Makes `item` the key's, or removes the key if that is null. */
static __noinline enum change replace(const struct text *key, struct item *item)
{
	struct bucket *bucket = lock_bucket(key);
	struct item **link, *old, *rest;
	enum change change;

	if (!bucket) {
		heap_free(item);
		return WAS_BUSY;
	}
	link = link_to(bucket, key);
	old = *link;
	rest = old ? old->next : NULL;
	if (item)
		item->next = rest;
	*link = item ? item : rest;
	heap_unlock(&bucket->lock);
	change = is_live(old) ? REPLACED : WAS_ABSENT;
	heap_free(old);
	return change;
}
