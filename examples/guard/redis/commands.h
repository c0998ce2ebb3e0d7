/* What the commands of user space have in common. */
#pragma once

#include "../tcp/server.h"
#include "protocol.h"
#include "store.h"

#define SYNTAX_ERROR "-ERR syntax error\r\n"
#define NOT_AN_INTEGER "-ERR value is not an integer or out of range\r\n"
#define OUT_OF_MEMORY "-OOM command not allowed when used memory > 'maxmemory'.\r\n"
#define OK "+OK\r\n"
#define NIL "$-1\r\n"

struct call {
	const struct command *command;
	struct text *words;
	__u64 count;
	struct session *session;
	struct buffer *replies;
};

struct command {
	const char *name;
	/* Counts the name too. A negative one is the least number of words. */
	int arity;
	/* Runs with the store locked. Returns the end of the reply, which is usually all of it or "". */
	const char *(*run)(struct call *call);
	/* Tells apart the commands that share a function. */
	int variant;
};

/* Each ends with a null name. */
extern const struct command string_commands[], key_commands[], sorted_set_commands[];

/* requests.c: reads the first request, as Redis would, and keeps its words until the next call.
 * Returns null if it is not whole, or is malformed, which ends the session.
 */
struct request *read_request(struct text *text, struct session *session);

/* keys.c: frees the discarded sets. */
void free_discarded(void);
/* keys.c: removes some of the keys that have expired, and all of them in a hundred calls. */
void sweep_keys(void);

/* replies.c: each returns "", for a command to return. */
const char *reply_error(struct buffer *replies, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *reply_wrong_arity(struct call *call);
const char *reply_integer(struct call *call, __s64 number);
const char *reply_text(struct call *call, const char *start, __u64 length);

static inline bool integer_of(const struct text *word, __s64 *number)
{
	return parse_integer(word->start, word->length, number);
}
