/* The commands for keys of any type, and their expiry. */
#include <fnmatch.h>

#include "commands.h"

/* So many buckets are swept at a time, since the kernel does not wait long for the lock. */
#define SWEPT_AT_ONCE 64

void free_discarded(void)
{
	for (struct sorted_set *set; (set = store->discarded); heap_free(set)) {
		for (struct member *member = set->first[0].next, *next; member; member = next) {
			next = member->links[0].next;
			remove_entry(&store->table, &member->entry);
		}
		store->discarded = set->next_discarded;
	}
}

static void remove_keys_in(__u64 bucket, bool only_expired)
{
	for (struct entry *entry = store->table.buckets[bucket], *next; entry; entry = next) {
		next = entry->next;
		if (!entry->owner && (!only_expired || has_expired((struct key *)entry)))
			remove_key((struct key *)entry);
	}
}

void sweep_keys(void)
{
	static __u64 bucket;

	for (__u64 swept = 0; store->has_deadlines && swept * 100 < count_buckets(&store->table);) {
		wait_for_lock(&store->lock);
		do {
			bucket = (bucket + 1) % count_buckets(&store->table);
			remove_keys_in(bucket, true);
		} while (++swept % SWEPT_AT_ONCE);
		heap_unlock(&store->lock);
	}
}

static const char *flush(struct call *call)
{
	const struct text *manner = &call->words[1];

	if (call->count > 2 || (call->count == 2 && !IS_WORD(manner, "sync") && !IS_WORD(manner, "async")))
		return SYNTAX_ERROR;
	for (__u64 bucket = 0; bucket < count_buckets(&store->table); bucket++)
		remove_keys_in(bucket, false);
	free_discarded();
	store->table.mask = store->table.split = store->has_deadlines = 0;
	return OK;
}

enum { KEEP, REMOVE };

static const char *count_named(struct call *call)
{
	__s64 found = 0;

	for (__u64 index = 1; index < call->count; index++) {
		struct key *key = find_key(&call->words[index]);

		found += key != NULL;
		if (key && call->command->variant == REMOVE)
			remove_key(key);
	}
	return reply_integer(call, found);
}

static const char *count_all(struct call *call)
{
	return reply_integer(call, store->keys);
}

static const char *type(struct call *call)
{
	struct key *key = find_key(&call->words[1]);

	return !key ? "+none\r\n" : key->set ? "+zset\r\n" : "+string\r\n";
}

/* The variant of the next two is their unit in milliseconds. */
static const char *expire(struct call *call)
{
	struct key *key = find_key(&call->words[1]);
	__s64 lifetime, deadline;

	if (call->count > 3)
		return reply_error(call->replies, "Unsupported option %.*s", (int)call->words[3].length,
				   call->words[3].start);
	if (!integer_of(&call->words[2], &lifetime))
		return NOT_AN_INTEGER;
	if (__builtin_mul_overflow(lifetime, call->command->variant, &lifetime) ||
	    __builtin_add_overflow(lifetime, now(), &deadline))
		return reply_error(call->replies, "invalid expire time in '%s' command", call->command->name);
	if (key && lifetime > 0)
		set_deadline(key, deadline);
	else if (key)
		remove_key(key);
	return reply_integer(call, key != NULL);
}

static const char *time_to_live(struct call *call)
{
	struct key *key = find_key(&call->words[1]);
	__s64 unit = call->command->variant, left;

	if (!key || !key->deadline)
		return reply_integer(call, key ? -1 : -2);
	left = key->deadline - now();
	return reply_integer(call, left < 0 ? 0 : (left + unit / 2) / unit);
}

static const char *persist(struct call *call)
{
	struct key *key = find_key(&call->words[1]);
	bool had_deadline = key && key->deadline;

	if (key)
		set_deadline(key, 0);
	return reply_integer(call, had_deadline);
}

static bool matches(const struct entry *entry, const struct text *pattern)
{
	char *name = strndup(entry->name, entry->length), *glob = strndup(pattern->start, pattern->length);
	bool is_match;

	if (!name || !glob)
		err(1, "cannot copy a name");
	is_match = !fnmatch(glob, name, 0);
	free(name);
	free(glob);
	return is_match;
}

static const char *reply_names(struct call *call, __u64 bucket, __u64 end, const struct text *pattern)
{
	struct buffer names = {};
	__s64 count = 0;

	for (; bucket < end; bucket++) {
		for (struct entry *entry = store->table.buckets[bucket]; entry; entry = entry->next) {
			if (entry->owner || has_expired((struct key *)entry) || (pattern && !matches(entry, pattern)))
				continue;
			reply_string(&names, entry->name, entry->length);
			count++;
		}
	}
	reply_number(call->replies, '*', count);
	append(call->replies, names.start, names.length);
	free(names.start);
	return "";
}

static const char *list(struct call *call)
{
	return reply_names(call, 0, count_buckets(&store->table), &call->words[1]);
}

/* The cursor is a bucket. Growth moves keys only to later buckets, so none is missed. */
static const char *scan(struct call *call)
{
	__s64 buckets = count_buckets(&store->table), cursor, step = 10, end;
	const struct text *pattern = NULL;

	if (!integer_of(&call->words[1], &cursor) || cursor < 0)
		return "-ERR invalid cursor\r\n";
	if (call->count % 2)
		return SYNTAX_ERROR;
	for (struct text *option = &call->words[2]; option < call->words + call->count; option += 2) {
		if (IS_WORD(option, "match"))
			pattern = &option[1];
		else if (IS_WORD(option, "count") && !integer_of(&option[1], &step))
			return NOT_AN_INTEGER;
		else if (!IS_WORD(option, "count") || step < 1)
			return SYNTAX_ERROR;
	}
	end = step < buckets - cursor ? cursor + step : buckets;
	APPEND(call->replies, "*2\r\n");
	reply_number(call->replies, '$', count_digits(end % buckets));
	append_number(call->replies, end % buckets);
	return reply_names(call, cursor, end, pattern);
}

const struct command key_commands[] = {
	{ "del", -2, count_named, REMOVE },
	{ "unlink", -2, count_named, REMOVE },
	{ "exists", -2, count_named, KEEP },
	{ "type", 2, type },
	{ "expire", -3, expire, 1000 },
	{ "pexpire", -3, expire, 1 },
	{ "ttl", 2, time_to_live, 1000 },
	{ "pttl", 2, time_to_live, 1 },
	{ "persist", 2, persist },
	{ "keys", 2, list },
	{ "scan", -2, scan },
	{ "dbsize", 1, count_all },
	{ "flushall", -1, flush },
	{ "flushdb", -1, flush },
	{},
};
