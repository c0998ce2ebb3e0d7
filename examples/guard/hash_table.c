/* A store in a hash table with chaining. */
#include "request.h"

HEAP(16 << 20);

#define BUCKET_BITS 12

struct entry {
	struct entry *next;
	__u64 key, value;
};

struct entry *buckets[1 << BUCKET_BITS];

/* The link that leads to the key's entry, or the null link that ends its chain. */
static struct entry **link_to(__u64 key)
{
	struct entry **link = &buckets[mix(key) >> (64 - BUCKET_BITS)];

	while (*link && (*link)->key != key)
		link = &(*link)->next;
	return link;
}

static enum status get(__u64 key, __u64 *value)
{
	struct entry *entry = *link_to(key);

	if (!entry)
		return MISSING;
	*value = entry->value;
	return DONE;
}

static enum status put(__u64 key, __u64 value)
{
	struct entry **link = link_to(key);

	if (!*link) {
		*link = heap_calloc(1, sizeof(**link));
		if (!*link)
			return FULL;
		(*link)->key = key;
	}
	(*link)->value = value;
	return DONE;
}

static enum status erase(__u64 key)
{
	struct entry **link = link_to(key), *entry = *link;

	if (!entry)
		return MISSING;
	*link = entry->next;
	heap_free(entry);
	return DONE;
}

#include "serve.h"
