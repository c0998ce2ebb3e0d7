/* Between server.c and the user-space half of a protocol. */
#pragma once

#include "text.h"

struct bpf_object;

struct session {
	struct buffer replies;
	/* The protocol's own. The connection stays in user space for as long as this is not null. */
	void *state;
	/* Set this to have the connection closed after the replies. */
	bool is_over;
};

struct protocol {
	int usual_port;
	const char *more_usage;
	/* Called once, when the heap is mapped. */
	void (*start)(struct bpf_object *object);
	/* Answers every whole request, and takes it off `requests`. */
	void (*answer)(struct session *session, struct text *requests);
	/* Frees a state that is not null. */
	void (*forget)(void *state);
	/* Called ten times a second. */
	void (*tick)(void);
};

/* The server's main(). It returns only if it was called wrongly. */
int run_server(const struct protocol *protocol, int count, char **arguments);

/* The address of a variable of the loaded object that lies in the heap. */
void *find_variable(const char *name);

/* As heap_lock(), but it ends the server if the holder was cancelled. */
void wait_for_lock(heap_lock_t *lock);
