/* Bytes that are read, and bytes that are written. For the kernel and user space alike. */
#pragma once

#include <linux/types.h>
#include <stdbool.h>
#include <stddef.h>

#ifdef __bpf__
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>
#else
#include <err.h>
#include <stdlib.h>
#include <string.h>
#define __noinline __attribute__((unused))
#endif

#include <ebpf_opt/heap.h>

struct text {
	char *start;
	__u64 length;
};

#define IS(text, literal) \
	((text).length == sizeof(literal) - 1 && !__builtin_memcmp((text).start, literal, sizeof(literal) - 1))

static inline void skip(struct text *text, __u64 length)
{
	text->start += length;
	text->length -= length;
}

/* It grows in user space. In the kernel, what does not fit is left out and noted. */
struct buffer {
	char *start;
	__u64 length, capacity;
	bool has_overflowed;
};

static __always_inline bool make_room(struct buffer *buffer, __u64 more)
{
	if (buffer->length + more <= buffer->capacity)
		return true;
#ifdef __bpf__
	buffer->has_overflowed = true;
	return false;
#else
	buffer->capacity = 2 * buffer->length + more;
	buffer->start = realloc(buffer->start, buffer->capacity);
	if (!buffer->start)
		err(1, "cannot grow a buffer");
	return true;
#endif
}

static __always_inline void append(struct buffer *buffer, const char *bytes, __u64 length)
{
	if (length && make_room(buffer, length)) {
		memcpy(buffer->start + buffer->length, bytes, length);
		buffer->length += length;
	}
}

#define APPEND(buffer, literal)                                                                     \
	do {                                                                                        \
		if (make_room(buffer, sizeof(literal) - 1)) {                                       \
			__builtin_memcpy((buffer)->start + (buffer)->length, literal, sizeof(literal) - 1); \
			(buffer)->length += sizeof(literal) - 1;                                    \
		}                                                                                   \
	} while (0)

/* Declares a variable in the heap, as a pointer to it. User space gets that from find_variable(). */
#ifdef __bpf__
#define SHARED(type, name) type name[1]
#else
#define SHARED(type, name) __attribute__((weak)) type *name
#endif
