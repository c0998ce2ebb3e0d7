/* A hash table that grows by one bucket at a time, so that no request waits for a rehash. */
#pragma once

#include "../tcp/text.h"

#define MOST_BUCKETS (1 << 20)

/* The start of a key or of a member. */
struct entry {
	struct entry *next;
	/* The sorted set of a member, and null for a key. */
	void *owner;
	char *name;
	__u32 length, hash;
};

struct table {
	/* Random, so that clients cannot aim their keys at one bucket. */
	__u64 seed;
	/* The buckets before `split` take one more bit of the hash than `mask` has. */
	__u64 entries, mask, split;
	struct entry *buckets[MOST_BUCKETS];
};

/* Eight bytes at any address. Told that they may be unaligned, clang would read them one by one. */
typedef __u64 __attribute__((may_alias)) any_word;

static __always_inline __u64 stir(__u64 hash)
{
	hash *= 0x9e3779b97f4a7c15;
	return hash ^ hash >> 29;
}

static __noinline __u32 hash_of(struct table *table, void *owner, const char *name, __u64 length)
{
	__u64 hash = table->seed + (__u64)owner + (length << 32), word;

	for (; length >= sizeof(word); length -= sizeof(word), name += sizeof(word))
		hash = stir(stir(hash ^ *(const any_word *)name));
	for (word = 0; length; length--)
		word = word << 8 | (__u8)*name++;
	return stir(stir(hash ^ word));
}

static __always_inline __u64 count_buckets(const struct table *table)
{
	return table->mask + 1 + table->split;
}

static __always_inline struct entry **bucket_of(struct table *table, __u32 hash)
{
	__u64 index = hash & table->mask;

	return &table->buckets[index < table->split ? hash & (2 * table->mask + 1) : index];
}

static __noinline struct entry *find_entry(struct table *table, void *owner, const struct text *name)
{
	__u32 hash = hash_of(table, owner, name->start, name->length);
	struct entry *entry = *bucket_of(table, hash);

	while (entry && (entry->hash != hash || entry->owner != owner || entry->length != name->length ||
			 memcmp(entry->name, name->start, name->length)))
		entry = entry->next;
	return entry;
}

static __always_inline void chain(struct entry **bucket, struct entry *entry)
{
	entry->next = *bucket;
	*bucket = entry;
}

static __noinline void split_bucket(struct table *table)
{
	struct entry *entry = table->buckets[table->split], *next;

	for (table->buckets[table->split] = NULL; entry; entry = next) {
		next = entry->next;
		chain(&table->buckets[entry->hash & (2 * table->mask + 1)], entry);
	}
	if (table->split++ == table->mask) {
		table->mask = 2 * table->mask + 1;
		table->split = 0;
	}
}

/* The name is copied to `place`, which lies in the entry's own block. */
static __noinline void add_entry(struct table *table, struct entry *entry, void *owner, const struct text *name,
				 char *place)
{
	entry->owner = owner;
	entry->name = place;
	entry->length = name->length;
	entry->hash = hash_of(table, owner, name->start, name->length);
	memcpy(entry->name, name->start, entry->length);
	chain(bucket_of(table, entry->hash), entry);
	if (++table->entries > count_buckets(table) && count_buckets(table) < MOST_BUCKETS)
		split_bucket(table);
}

/* Frees the entry's block too. */
static __noinline void remove_entry(struct table *table, struct entry *entry)
{
	struct entry **link = bucket_of(table, entry->hash);

	while (*link != entry)
		link = &(*link)->next;
	*link = entry->next;
	table->entries--;
	heap_free(entry);
}
