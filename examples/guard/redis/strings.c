/* The commands for strings, with every option. */
#include <stdio.h>

#include "commands.h"

static const char *reply_value(struct call *call, struct key *key)
{
	return key ? reply_text(call, string_of(key), key->string_length) : NIL;
}

static const char *get(struct call *call)
{
	struct key *key = find_key(&call->words[1]);

	return key && key->set ? WRONG_TYPE : reply_value(call, key);
}

static const char *get_many(struct call *call)
{
	reply_number(call->replies, '*', call->count - 1);
	for (__u64 index = 1; index < call->count; index++) {
		struct key *key = find_key(&call->words[index]);

		if (key && !key->set)
			reply_value(call, key);
		else
			APPEND(call->replies, NIL);
	}
	return "";
}

static const char *measure(struct call *call)
{
	struct key *key = find_key(&call->words[1]);

	return key && key->set ? WRONG_TYPE : reply_integer(call, key ? key->string_length : 0);
}

enum option { NX = 1, XX = 2, GET = 4, KEEPTTL = 8, EX = 16, PX = 32, EXAT = 64, PXAT = 128 };
#define TIMES (EX | PX | EXAT | PXAT)

static enum option option_of(const struct text *word)
{
	static const char *const names[] = { "nx", "xx", "get", "keepttl", "ex", "px", "exat", "pxat" };

	for (unsigned index = 0; index < sizeof(names) / sizeof(*names); index++)
		if (is_word(word, names[index], strlen(names[index])))
			return 1 << index;
	return 0;
}

static const char *put(struct call *call, const struct text *string, int options, const struct text *time)
{
	struct key *old = find_key(&call->words[1]);
	__u64 length = call->replies->length;
	const char *ending = OK;
	__s64 deadline = 0;

	if (time && !integer_of(time, &deadline))
		return NOT_AN_INTEGER;
	if (time && (deadline <= 0 || __builtin_mul_overflow(deadline, options & (EX | EXAT) ? 1000 : 1, &deadline) ||
		     __builtin_add_overflow(deadline, options & (EX | PX) ? now() : 0, &deadline)))
		return reply_error(call->replies, "invalid expire time in '%s' command", call->command->name);
	if (options & GET && old && old->set)
		return WRONG_TYPE;
	if (options & GET)
		ending = reply_value(call, old);
	if (options & (old ? NX : XX))
		return options & GET ? ending : NIL;
	if (put_string(old, &call->words[1], string, old && options & KEEPTTL ? old->deadline : deadline))
		return ending;
	call->replies->length = length;
	return OUT_OF_MEMORY;
}

static const char *set(struct call *call)
{
	int options = call->command->variant;
	const struct text *time = NULL;

	for (__u64 index = 3; index < call->count; index++) {
		int option = option_of(&call->words[index]);
		int rivals = option & (NX | XX) ? NX | XX : option == GET ? 0 : KEEPTTL | TIMES;

		if (!option || options & rivals & ~option || (option & TIMES && ++index == call->count))
			return SYNTAX_ERROR;
		if (option & TIMES)
			time = &call->words[index];
		options |= option;
	}
	return put(call, &call->words[2], options, time);
}

static const char *set_with_time(struct call *call)
{
	return put(call, &call->words[3], call->command->variant, &call->words[2]);
}

static const char *set_if_absent(struct call *call)
{
	if (find_key(&call->words[1]))
		return ":0\r\n";
	return put_string(NULL, &call->words[1], &call->words[2], 0) ? ":1\r\n" : OUT_OF_MEMORY;
}

/* Allocates first, so that it sets all or none. */
static const char *set_many(struct call *call)
{
	struct text *end = call->words + call->count, *pair;
	struct key *spare = NULL, *key, *old;
	bool is_full = false;

	if (call->count % 2 == 0)
		return reply_wrong_arity(call);
	for (pair = end; pair > &call->words[1] && !is_full;) {
		pair -= 2;
		key = new_key(pair, pair[1].length);
		is_full = !key;
		if (key) {
			key->entry.next = (struct entry *)spare;
			spare = key;
		}
	}
	for (; (key = spare); pair += 2) {
		spare = (struct key *)key->entry.next;
		if (is_full) {
			heap_free(key);
			continue;
		}
		if ((old = find_key(pair)))
			remove_key(old);
		add_key(key, pair);
		memcpy(string_of(key), pair[1].start, pair[1].length);
	}
	return is_full ? OUT_OF_MEMORY : OK;
}

static const char *add(struct call *call)
{
	struct key *key = find_key(&call->words[1]);
	__s64 step = 1, number = 0;
	char digits[24];
	struct text sum = { digits };

	if (call->count == 3 && !integer_of(&call->words[2], &step))
		return NOT_AN_INTEGER;
	if (__builtin_mul_overflow(step, call->command->variant, &step))
		return "-ERR decrement would overflow\r\n";
	if (key && key->set)
		return WRONG_TYPE;
	if (key && !parse_integer(string_of(key), key->string_length, &number))
		return NOT_AN_INTEGER;
	if (__builtin_add_overflow(number, step, &number))
		return "-ERR increment or decrement would overflow\r\n";
	sum.length = sprintf(digits, "%lld", number);
	if (!put_string(key, &call->words[1], &sum, key ? key->deadline : 0))
		return OUT_OF_MEMORY;
	return reply_integer(call, number);
}

static const char *extend(struct call *call)
{
	struct key *old = find_key(&call->words[1]), *key;
	const struct text *more = &call->words[2];
	__u64 length = old ? old->string_length : 0;

	if (old && old->set)
		return WRONG_TYPE;
	key = new_key(&call->words[1], length + more->length);
	if (!key)
		return OUT_OF_MEMORY;
	add_key(key, &call->words[1]);
	memcpy(string_of(key) + length, more->start, more->length);
	if (old) {
		memcpy(string_of(key), string_of(old), length);
		set_deadline(key, old->deadline);
		remove_key(old);
	}
	return reply_integer(call, key->string_length);
}

const struct command string_commands[] = {
	{ "get", 2, get },
	{ "mget", -2, get_many },
	{ "strlen", 2, measure },
	{ "set", -3, set },
	{ "getset", 3, set, GET },
	{ "setex", 4, set_with_time, EX },
	{ "psetex", 4, set_with_time, PX },
	{ "setnx", 3, set_if_absent },
	{ "mset", -3, set_many },
	{ "incr", 2, add, 1 },
	{ "incrby", 3, add, 1 },
	{ "decr", 2, add, -1 },
	{ "decrby", 3, add, -1 },
	{ "append", 3, extend },
	{},
};
