/* Redis's GET, SET, DEL, ZADD and ZRANGE over TCP, answered at sk_skb.
 *
 * A command returns false, having changed nothing, if it is not of the common form or the heap is
 * full. redis/server.c then answers it from the same store.
 */
#include "redis/protocol.h"
#include "redis/score.h"
#include "redis/store.h"
#include "tcp/kernel.h"

HEAP(256 << 20);

#define WORDS 256
/* User space may be preempted while it holds the store. */
#define LOCK_ATTEMPTS 2048
/* Room for the reply of any command that changes the store. */
#define SHORT_REPLY 80

/* The request at hand, and what its command works with. */
struct call {
	struct text *requests;
	struct buffer *replies;
	enum parsed parsed;
	/* What the second word names, or null. */
	struct key *key;
	struct range range;
	__s64 scores[WORDS / 2];
	struct request request;
};

static __noinline bool get(struct call *call)
{
	if (call->request.count != 2)
		return false;
	if (!call->key)
		APPEND(call->replies, "$-1\r\n");
	else if (call->key->set)
		APPEND(call->replies, WRONG_TYPE);
	else
		reply_string(call->replies, string_of(call->key), call->key->string_length);
	return true;
}

/* Returns -1 unless the request is "SET key value [EX seconds | PX milliseconds]". */
static __noinline __s64 deadline_of(struct request *request)
{
	struct text *words = request->words;

	if (request->count == 3)
		return 0;
	if (request->count != 5 || !parse_integer(words[4].start, words[4].length, &request->number) ||
	    request->number < 1 || request->number > 1LL << 40)
		return -1;
	if (IS_WORD(&words[3], "ex"))
		return now() + request->number * 1000;
	return IS_WORD(&words[3], "px") ? now() + request->number : -1;
}

static __noinline bool set(struct call *call)
{
	__s64 deadline = deadline_of(&call->request);

	if (deadline < 0 || !put_string(call->key, &call->request.words[1], &call->request.words[2], deadline))
		return false;
	APPEND(call->replies, "+OK\r\n");
	return true;
}

static __noinline bool del(struct call *call)
{
	struct request *request = &call->request;

	request->number = 0;
	for (struct text *name = &request->words[1]; name < request->words + request->count; name++) {
		struct key *key = find_key(name);

		if (key) {
			remove_key(key);
			request->number++;
		}
	}
	reply_number(call->replies, ':', request->number);
	return true;
}

static __noinline bool read_scores(struct call *call)
{
	struct request *request = &call->request;
	__s64 *score = call->scores;

	for (struct text *pair = &request->words[2]; pair < request->words + request->count; pair += 2)
		if (!parse_plain_score(pair, score++))
			return false;
	return request->count >= 4 && request->count % 2 == 0;
}

static __noinline void set_scores(struct call *call)
{
	struct request *request = &call->request;
	__s64 *score = call->scores;

	for (struct text *pair = &request->words[2]; pair < request->words + request->count; pair += 2)
		set_score(call->key->set, find_member(call->key->set, &pair[1]), *score++);
}

/* ZADD key score member [score member ...] */
static __noinline bool zadd(struct call *call)
{
	struct text *words = call->request.words;
	__u64 size;

	if (!read_scores(call))
		return false;
	if (call->key && !call->key->set) {
		APPEND(call->replies, WRONG_TYPE);
		return true;
	}
	call->key = prepare_members(call->key, &words[1], &words[2], words + call->request.count);
	if (!call->key)
		return false;
	size = call->key->set->size;
	set_scores(call);
	reply_number(call->replies, ':', call->key->set->size - size);
	return true;
}

/* Only a whole score is written here. */
static __noinline bool reply_score(struct buffer *replies, __s64 score)
{
	__u64 size;

	if (!is_whole(score, &size))
		return false;
	reply_number(replies, '$', (score < 0) + count_digits(size));
	if (score < 0)
		APPEND(replies, "-");
	append_number(replies, size);
	return true;
}

static __noinline bool reply_members(struct call *call)
{
	struct member *member = member_at(call->key->set, call->range.first);

	for (; call->range.first <= call->range.last && !call->replies->has_overflowed; call->range.first++) {
		reply_string(call->replies, member->entry.name, member->entry.length);
		if (call->request.count == 5 && !reply_score(call->replies, member->score))
			return false;
		member = member->links[0].next;
	}
	return true;
}

/* ZRANGE key first last [WITHSCORES] */
static __noinline bool zrange(struct call *call)
{
	struct text *words = call->request.words;

	if (call->request.count != 4 && !(call->request.count == 5 && IS_WORD(&words[4], "withscores")))
		return false;
	if (!parse_integer(words[2].start, words[2].length, &call->range.first) ||
	    !parse_integer(words[3].start, words[3].length, &call->range.last))
		return false;
	if (call->key && !call->key->set) {
		APPEND(call->replies, WRONG_TYPE);
	} else if (!call->key || !clip(&call->range, call->key->set->size)) {
		APPEND(call->replies, "*0\r\n");
	} else {
		reply_number(call->replies, '*', (call->range.last - call->range.first + 1) * (call->request.count - 3));
		return reply_members(call);
	}
	return true;
}

static bool execute(struct call *call)
{
	struct text *command = &call->request.words[0];

	if (IS_WORD(command, "del"))
		return del(call);
	call->key = find_key(&call->request.words[1]);
	if (IS_WORD(command, "get"))
		return get(call);
	if (IS_WORD(command, "set"))
		return set(call);
	if (IS_WORD(command, "zadd"))
		return zadd(call);
	return IS_WORD(command, "zrange") && zrange(call);
}

static __noinline bool lock_store(void)
{
	for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++)
		if (heap_trylock(&store->lock))
			return true;
	return false;
}

static __noinline bool answer_next(struct call *call)
{
	__u64 length = call->replies->length;
	bool is_answered;

	call->parsed = call->requests->length ? parse_request(&call->request, call->requests) : PARTIAL;
	if (call->parsed != WHOLE || call->request.count < 2 || !make_room(call->replies, SHORT_REPLY) ||
	    !lock_store())
		return false;
	is_answered = execute(call) && !call->replies->has_overflowed;
	store->commands_in_kernel += is_answered;
	heap_unlock(&store->lock);
	if (is_answered)
		skip(call->requests, call->request.end - call->requests->start);
	else
		call->replies->length = length;
	return is_answered;
}

static bool answer_stream(struct text *requests, struct buffer *replies)
{
	struct call *call = heap_malloc(sizeof(*call) + WORDS * sizeof(struct text));
	bool is_ours;

	if (!call)
		return false;
	call->requests = requests;
	call->replies = replies;
	call->request.capacity = WORDS;
	while (answer_next(call))
		;
	is_ours = call->parsed == PARTIAL;
	heap_free(call);
	return is_ours;
}
