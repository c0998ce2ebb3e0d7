/* get, set and delete in memcached's text protocol. For the kernel and user space alike. */
#pragma once

#include "cache.h"

#define LONGEST_KEY 250
#define LARGEST_VALUE (1 << 20)
/* A longer expiry is a Unix time. */
#define LONGEST_LIFETIME (30 * 24 * 3600)
/* Room for any reply but a get's. */
#define SHORT_REPLY 64

#define BAD_DATA "CLIENT_ERROR bad data chunk\r\n"

/* Only the first changes anything. The last two befall only the kernel. */
enum outcome { ANSWERED, MALFORMED, PARTIAL, UNKNOWN, GET_IS_STUCK, CHANGE_IS_STUCK };

struct call {
	struct text *requests;
	struct buffer *replies;
	/* What is left of the request's first line, and all that follows that. */
	struct text line, rest;
	/* The line's first words. Missing ones are empty. */
	union {
		struct text words[7];
		struct {
			struct text command, key, flags, expiry, size, last, excess;
		};
	};
	__u64 expires, bytes;
	bool is_quiet;
};

/* Takes the next word off the line. It is empty at the end. */
static __noinline void take_word(struct text *line, struct text *word)
{
	char *next = line->start, *end = next + line->length;

	while (next < end && *next == ' ')
		next++;
	for (word->start = next; next < end && *next != ' '; next++)
		;
	word->length = next - word->start;
	*line = (struct text){ next, end - next };
}

/* Returns -1 unless the word is a number of 32 bits. Takes leading zeros off it. */
static __noinline __s64 number(struct text *word)
{
	__s64 value = 0;

	while (word->length > 1 && *word->start == '0')
		skip(word, 1);
	if (!word->length || word->length > 10)
		return -1;
	for (const char *next = word->start; next < word->start + word->length; next++) {
		if (*next < '0' || *next > '9')
			return -1;
		value = value * 10 + *next - '0';
	}
	return value >> 32 ? -1 : value;
}

/* Returns false if the key's bucket is busy. */
static __noinline bool append_item(struct call *call)
{
	struct bucket *bucket = lock_bucket(&call->key);
	struct item *item;

	if (!bucket)
		return false;
	item = *link_to(bucket, &call->key);
	if (is_live(item))
		append(call->replies, item->reply, item->reply_length);
	heap_unlock(&bucket->lock);
	return true;
}

static __noinline enum outcome get(struct call *call)
{
	for (; call->key.length; take_word(&call->line, &call->key)) {
		if (call->key.length > LONGEST_KEY)
			return MALFORMED;
		if (!append_item(call))
			return GET_IS_STUCK;
	}
	APPEND(call->replies, "END\r\n");
	return call->replies->has_overflowed ? GET_IS_STUCK : ANSWERED;
}

static __noinline void take_arguments(struct call *call)
{
	for (struct text *word = &call->flags; word <= &call->excess; word++)
		take_word(&call->line, word);
}

static __noinline bool read_numbers(struct call *call)
{
	bool is_past = *call->expiry.start == '-';
	__s64 lifetime;

	skip(&call->expiry, is_past);
	lifetime = number(&call->expiry);
	if (lifetime < 0)
		return false;
	if (lifetime && (is_past || lifetime <= LONGEST_LIFETIME))
		lifetime = is_past ? 1 : cache->now + lifetime;
	call->expires = lifetime;
	call->bytes = number(&call->size);
	return number(&call->flags) >= 0 && (__s64)call->bytes >= 0;
}

/* Writes the word and a separator, and returns their end. */
static __noinline char *put_word(char *place, const char *start, __u64 length, char separator)
{
	place[length] = separator;
	return (char *)memcpy(place, start, length) + length + 1;
}

/* Returns null if the heap is full. */
static __noinline struct item *new_item(struct call *call)
{
	__u64 length = call->key.length + call->flags.length + call->size.length + call->bytes +
		       sizeof("VALUE   \r\n\r\n") - 1;
	struct item *item = heap_malloc(sizeof(*item) + length);
	char *place;

	if (!item)
		return NULL;
	item->expires = call->expires;
	item->key_length = call->key.length;
	item->reply_length = length;
	__builtin_memcpy(item->reply, "VALUE ", 6);
	place = put_word(item->reply + 6, call->key.start, call->key.length, ' ');
	place = put_word(place, call->flags.start, call->flags.length, ' ');
	place = put_word(place, call->size.start, call->size.length, '\r');
	*place = '\n';
	put_word(place + 1, call->rest.start, call->bytes + 1, '\n');
	return item;
}

/* set key flags expiry bytes [noreply], and a line of data */
static __noinline enum outcome set(struct call *call)
{
	struct item *item;

	if (!call->size.length || call->excess.length)
		return UNKNOWN;
	call->is_quiet = IS(call->last, "noreply");
	if (!read_numbers(call) || call->key.length > LONGEST_KEY)
		return MALFORMED;
	if (call->rest.length < call->bytes + 2)
		return PARTIAL;
	if (call->rest.start[call->bytes] != '\r' || call->rest.start[call->bytes + 1] != '\n') {
		APPEND(call->replies, BAD_DATA);
	} else {
		/* If the new value cannot be kept, the old one must still go. */
		item = call->bytes <= LARGEST_VALUE ? new_item(call) : NULL;
		if (replace(&call->key, item) == WAS_BUSY)
			return CHANGE_IS_STUCK;
		if (item)
			APPEND(call->replies, "STORED\r\n");
		else if (call->bytes > LARGEST_VALUE)
			APPEND(call->replies, "SERVER_ERROR object too large for cache\r\n");
		else
			APPEND(call->replies, "SERVER_ERROR out of memory storing object\r\n");
	}
	skip(&call->rest, call->bytes + 2);
	return ANSWERED;
}

/* delete key [0] [noreply] */
static __noinline enum outcome delete(struct call *call)
{
	struct text *last = &call->words[2 + IS(call->words[2], "0")];
	enum change change;

	call->is_quiet = IS(*last, "noreply");
	if (call->key.length > LONGEST_KEY || (last->length && !call->is_quiet))
		return MALFORMED;
	change = replace(&call->key, NULL);
	if (change == WAS_BUSY)
		return CHANGE_IS_STUCK;
	if (change == REPLACED)
		APPEND(call->replies, "DELETED\r\n");
	else
		APPEND(call->replies, "NOT_FOUND\r\n");
	return ANSWERED;
}

static __noinline bool take_line(struct call *call)
{
	char *start = call->requests->start, *end = memchr(start, '\n', call->requests->length);

	if (!end)
		return false;
	call->line = (struct text){ start, end - start - (end > start && end[-1] == '\r') };
	call->rest = (struct text){ end + 1, start + call->requests->length - end - 1 };
	return true;
}

static __noinline enum outcome execute(struct call *call)
{
	call->is_quiet = false;
	take_word(&call->line, &call->command);
	take_word(&call->line, &call->key);
	if (call->key.length && IS(call->command, "get"))
		return get(call);
	take_arguments(call);
	if (IS(call->command, "set"))
		return set(call);
	return call->key.length && IS(call->command, "delete") ? delete(call) : UNKNOWN;
}

/* Answers the first request and takes it off the requests, or says why not. */
static __noinline enum outcome answer_next(struct call *call)
{
	__u64 length = call->replies->length;
	enum outcome outcome;

	if (!take_line(call))
		return PARTIAL;
	outcome = make_room(call->replies, SHORT_REPLY) ? execute(call) : CHANGE_IS_STUCK;
	if (outcome != ANSWERED || call->is_quiet)
		call->replies->length = length;
	if (outcome != ANSWERED && outcome != MALFORMED)
		return outcome;
	if (outcome == MALFORMED && !call->is_quiet)
		APPEND(call->replies, "CLIENT_ERROR bad command line format\r\n");
	*call->requests = call->rest;
	return ANSWERED;
}
