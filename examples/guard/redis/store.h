/* The keys, which hold strings or sorted sets. Every function here needs the store's lock. */
#pragma once

#include "sorted_set.h"

#ifndef __bpf__
#include <time.h>
#endif

struct key {
	struct entry entry;
	/* A Unix time in milliseconds, or zero for never. */
	__s64 deadline;
	/* Null for a string, which follows the name. */
	struct sorted_set *set;
	__u64 string_length;
	char name[];
};

struct store {
	heap_lock_t lock;
	__u64 keys, random;
	/* The Unix time in milliseconds at which the monotonic clock read zero. User space keeps it. */
	__s64 clock_start;
	/* Zero until some key gets a deadline. */
	__u64 has_deadlines;
	__u64 commands_in_kernel;
	/* Sets whose keys are gone. User space frees them, since that can take long. */
	struct sorted_set *discarded;
	struct table table;
};

SHARED(struct store, store);

static __always_inline __s64 now(void)
{
#ifdef __bpf__
	return store->clock_start + bpf_ktime_get_ns() / 1000000;
#else
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return store->clock_start + time.tv_sec * 1000 + time.tv_nsec / 1000000;
#endif
}

static __always_inline bool has_expired(const struct key *key)
{
	return key->deadline && key->deadline < now();
}

static __always_inline char *string_of(struct key *key)
{
	return key->name + key->entry.length;
}

static __always_inline void remove_key(struct key *key)
{
	if (key->set) {
		key->set->next_discarded = store->discarded;
		store->discarded = key->set;
	}
	remove_entry(&store->table, &key->entry);
	store->keys--;
}

/* A key that has expired is removed instead. */
static __noinline struct key *find_key(const struct text *name)
{
	struct key *key = (struct key *)find_entry(&store->table, NULL, name);

	if (!key || !has_expired(key))
		return key;
	remove_key(key);
	return NULL;
}

/* A key with room for a string, or null if the heap is full. */
static __noinline struct key *new_key(const struct text *name, __u64 string_length)
{
	struct key *key = heap_malloc(sizeof(*key) + name->length + string_length);

	if (key) {
		key->deadline = 0;
		key->set = NULL;
		key->string_length = string_length;
	}
	return key;
}

static __always_inline void add_key(struct key *key, const struct text *name)
{
	add_entry(&store->table, &key->entry, NULL, name, key->name);
	store->keys++;
}

static __always_inline void set_deadline(struct key *key, __s64 deadline)
{
	key->deadline = deadline;
	store->has_deadlines |= deadline;
}

/* `old` is null, or the key of that name. If the heap is full, this changes nothing and returns false. */
static __noinline bool put_string(struct key *old, const struct text *name, const struct text *string,
				       __s64 deadline)
{
	bool fits = old && !old->set && old->string_length == string->length;
	struct key *key = fits ? old : new_key(name, string->length);

	if (!key)
		return false;
	if (!fits)
		add_key(key, name);
	memcpy(string_of(key), string->start, string->length);
	set_deadline(key, deadline);
	if (old && !fits)
		remove_key(old);
	return true;
}

static __always_inline struct key *add_sorted_set(const struct text *name)
{
	struct sorted_set *set = heap_calloc(1, sizeof(*set));
	struct key *key = set ? new_key(name, 0) : NULL;

	if (!key) {
		heap_free(set);
		return NULL;
	}
	key->set = set;
	add_key(key, name);
	return key;
}

static __always_inline struct member *find_member(struct sorted_set *set, const struct text *name)
{
	return (struct member *)find_entry(&store->table, set, name);
}

/* Adds a member to the table, but not yet to the list. Returns null if the heap is full. */
static __noinline struct member *add_member(struct sorted_set *set, const struct text *name)
{
	/* One in four rises to the next level: a level for each two zeros at the end of a random number. */
	__u64 bits = stir(stir(++store->random)), every_second = 0xaaaaaaaaULL % (1 << 2 * (LEVELS - 1));
	__u64 height = 1 + __builtin_popcountll(~bits & (bits - 1) & every_second);
	struct member *member = heap_malloc(sizeof(*member) + height * sizeof(struct link) + name->length);

	if (member) {
		member->is_linked = false;
		member->height = height;
		add_entry(&store->table, &member->entry, set, name, (char *)&member->links[height]);
	}
	return member;
}

/* Undoes add_member() for those of the pairs' members that never got a score, and add_sorted_set() if
 * none did.
 */
static __always_inline void tidy_up(struct key *key, const struct text *pairs, const struct text *end)
{
	for (; pairs < end; pairs += 2) {
		struct member *member = find_member(key->set, &pairs[1]);

		if (member && !member->is_linked)
			remove_entry(&store->table, &member->entry);
	}
	if (!key->set->size)
		remove_key(key);
}

/* Allocates what these pairs of a score and a member need, so that a full heap cannot stop a command
 * halfway. `key` is null or a sorted set. Returns the key, or null after changing nothing.
 */
static __noinline struct key *prepare_members(struct key *key, const struct text *name,
						   const struct text *pairs, const struct text *end)
{
	if (!key && !(key = add_sorted_set(name)))
		return NULL;
	for (const struct text *pair = pairs; pair < end; pair += 2) {
		if (!find_member(key->set, &pair[1]) && !add_member(key->set, &pair[1])) {
			tidy_up(key, pairs, pair);
			return NULL;
		}
	}
	return key;
}
