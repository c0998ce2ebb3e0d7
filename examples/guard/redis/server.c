/* The user-space half of redis.c. It answers what the kernel leaves, from the same store. */
#include <stdio.h>
#include <strings.h>
#include <sys/random.h>

#include "commands.h"

/* How much of an unknown command its error quotes. */
#define QUOTED 128

/* The state of a session between MULTI and EXEC. */
struct transaction {
	/* The commands, encoded again. */
	struct buffer queued;
	__u64 count;
	bool is_spoilt;
};

static __u64 commands_in_user_space;

static void dispatch(struct session *session, struct request *request);

static void forget(void *state)
{
	free(((struct transaction *)state)->queued.start);
	free(state);
}

static const char *begin(struct call *call)
{
	if (call->session->state)
		return "-ERR MULTI calls can not be nested\r\n";
	call->session->state = calloc(1, sizeof(struct transaction));
	return call->session->state ? OK : OUT_OF_MEMORY;
}

static const char *discard(struct call *call)
{
	if (!call->session->state)
		return "-ERR DISCARD without MULTI\r\n";
	forget(call->session->state);
	call->session->state = NULL;
	return OK;
}

static const char *commit(struct call *call)
{
	struct transaction *transaction = call->session->state;
	struct text queued;

	if (!transaction)
		return "-ERR EXEC without MULTI\r\n";
	if (transaction->is_spoilt) {
		discard(call);
		return "-EXECABORT Transaction discarded because of previous errors.\r\n";
	}
	call->session->state = NULL;
	reply_number(call->replies, '*', transaction->count);
	for (queued = (struct text){ transaction->queued.start, transaction->queued.length }; queued.length;) {
		struct request *request = read_request(&queued, call->session);

		skip(&queued, request->end - queued.start);
		dispatch(call->session, request);
	}
	forget(transaction);
	return "";
}

static const char *quit(struct call *call)
{
	call->session->is_over = true;
	return OK;
}

static const char *echo(struct call *call)
{
	if (call->count > 2)
		return reply_wrong_arity(call);
	return call->count == 1 ? "+PONG\r\n" : reply_text(call, call->words[1].start, call->words[1].length);
}

static const char *select_database(struct call *call)
{
	__s64 number;

	if (!integer_of(&call->words[1], &number))
		return NOT_AN_INTEGER;
	return number ? "-ERR DB index is out of range\r\n" : OK;
}

static const char *info(struct call *call)
{
	char text[256];

	return reply_text(call, text,
			  sprintf(text, "# Stats\r\nloading:0\r\nkeys:%llu\r\ncommands_in_kernel:%llu\r\n"
					"commands_in_user_space:%llu\r\n",
				  store->keys, store->commands_in_kernel, commands_in_user_space));
}

/* redis-benchmark asks whether anything is saved. */
static const char *config(struct call *call)
{
	if (call->count != 3 || !IS_WORD(&call->words[1], "get"))
		return "-ERR only CONFIG GET with one name is supported\r\n";
	if (IS_WORD(&call->words[2], "save"))
		return "*2\r\n$4\r\nsave\r\n$0\r\n\r\n";
	return IS_WORD(&call->words[2], "appendonly") ? "*2\r\n$10\r\nappendonly\r\n$2\r\nno\r\n" : "*0\r\n";
}

/* These are never queued. */
static const struct command session_commands[] = {
	{ "multi", 1, begin }, { "discard", 1, discard }, { "exec", 1, commit }, { "quit", -1, quit }, {},
};

static const struct command server_commands[] = {
	{ "ping", -1, echo },	{ "echo", 2, echo },	  { "select", 2, select_database },
	{ "info", -1, info },	{ "config", -2, config }, {},
};

static const struct command *find_command(const struct command *command, const struct text *name)
{
	while (command->name && !is_word(name, command->name, strlen(command->name)))
		command++;
	return command->name ? command : NULL;
}

static void reply_unknown(struct call *call)
{
	char quoted[QUOTED + sizeof("'' ")] = "";
	const struct text *word = call->words;
	int length = 0;

	while (++word < call->words + call->count && length < QUOTED) {
		int shown = word->length < (__u64)(QUOTED - length) ? (int)word->length : QUOTED - length;

		length += sprintf(quoted + length, "'%.*s' ", shown, word->start);
	}
	reply_error(call->replies, "unknown command '%.*s', with args beginning with: %s",
		    call->words->length < QUOTED ? (int)call->words->length : QUOTED, call->words->start, quoted);
}

/* A web page can make a browser send HTTP here, with commands in its body. */
static bool is_http(const struct text *name)
{
	return IS_WORD(name, "post") || (name->length == 5 && !strncasecmp(name->start, "host:", 5));
}

static void dispatch(struct session *session, struct request *request)
{
	const struct command *const queueable[] = { string_commands, sorted_set_commands, key_commands,
						    server_commands };
	struct call call = { find_command(session_commands, request->words), request->words, request->count,
			     session, &session->replies };
	struct transaction *transaction = session->state;
	bool is_queued = transaction && !call.command;
	const char *ending;

	for (unsigned index = 0; !call.command && index < sizeof(queueable) / sizeof(*queueable); index++)
		call.command = find_command(queueable[index], call.words);
	if (!call.command && is_http(call.words)) {
		session->is_over = true;
	} else if (!call.command || (call.command->arity < 0 ? (__s64)call.count < -call.command->arity :
							       (__s64)call.count != call.command->arity)) {
		if (call.command)
			reply_wrong_arity(&call);
		else
			reply_unknown(&call);
		if (transaction)
			transaction->is_spoilt = true;
	} else if (is_queued) {
		reply_number(&transaction->queued, '*', call.count);
		for (__u64 index = 0; index < call.count; index++)
			reply_string(&transaction->queued, call.words[index].start, call.words[index].length);
		transaction->count++;
		APPEND(call.replies, "+QUEUED\r\n");
	} else {
		ending = call.command->run(&call);
		append(call.replies, ending, strlen(ending));
		commands_in_user_space++;
	}
}

static void answer(struct session *session, struct text *requests)
{
	struct request *request;

	while (requests->length && !session->is_over && (request = read_request(requests, session))) {
		skip(requests, request->end - requests->start);
		if (!request->count)
			continue;
		wait_for_lock(&store->lock);
		free_discarded();
		dispatch(session, request);
		heap_unlock(&store->lock);
	}
}

static void tick(void)
{
	struct timespec wall, monotonic;

	clock_gettime(CLOCK_REALTIME, &wall);
	clock_gettime(CLOCK_MONOTONIC, &monotonic);
	store->clock_start = (wall.tv_sec - monotonic.tv_sec) * 1000 + (wall.tv_nsec - monotonic.tv_nsec) / 1000000;
	sweep_keys();
	if (store->discarded) {
		wait_for_lock(&store->lock);
		free_discarded();
		heap_unlock(&store->lock);
	}
}

static void start(struct bpf_object *object)
{
	store = find_variable("store");
	if (getentropy(&store->table.seed, sizeof(__u64)) || getentropy(&store->random, sizeof(__u64)))
		err(1, "cannot get random numbers");
	tick();
}

int main(int count, char **arguments)
{
	static const struct protocol redis = { 6379, "", start, answer, forget, tick };

	return run_server(&redis, count, arguments);
}
