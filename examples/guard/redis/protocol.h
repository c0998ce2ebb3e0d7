/* Version 2 of Redis's protocol. A request is "*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n". */
#pragma once

#include "../tcp/text.h"

#define LONGEST_WORD (512 << 20)
#define MOST_WORDS 0x7fffffff
#define LARGEST_INTEGER 0x7fffffffffffffffULL

#define WRONG_TYPE "-WRONGTYPE Operation against a key holding the wrong kind of value\r\n"

struct request {
	/* After the request, or at the line that was not understood. */
	char *end;
	/* The number in the last header. */
	__s64 number;
	__u64 count, announced, capacity;
	struct text words[];
};

enum parsed { WHOLE, PARTIAL, UNUSUAL, TOO_MANY_WORDS };

/* Takes only what "%lld" would print, as Redis does. */
static __noinline bool parse_integer(const char *next, __u64 length, __s64 *number)
{
	const char *end = next + length;
	bool is_negative = length && *next == '-';
	__u64 value = 0;

	next += is_negative;
	if (next == end || end - next > 19 || (*next == '0' && length > 1))
		return false;
	for (; next < end; next++) {
		if (*next < '0' || *next > '9')
			return false;
		value = value * 10 + *next - '0';
	}
	*number = is_negative ? -value : value;
	return value <= LARGEST_INTEGER + is_negative;
}

/* Reads a line such as "$3\r\n". Like Redis, it does not look at the byte after '\r'. */
static __noinline enum parsed parse_header(struct request *request, const char *end, char mark)
{
	char *line = request->end, *next = line + 1;
	__u64 number = 0;

	for (; next < end && (__u8)(*next - '0') < 10; next++)
		number = number * 10 + *next - '0';
	if (end - next < 2)
		return PARTIAL;
	if (*line != mark || *next != '\r' || next == line + 1 || next > line + 11 ||
	    (line[1] == '0' && next > line + 2) || number > (mark == '*' ? MOST_WORDS : LONGEST_WORD))
		return UNUSUAL;
	request->number = number;
	request->end = next + 2;
	return WHOLE;
}

static __noinline enum parsed parse_word(struct request *request, char *end)
{
	enum parsed parsed = parse_header(request, end, '$');

	if (parsed != WHOLE)
		return parsed;
	if (request->count == request->capacity)
		return TOO_MANY_WORDS;
	if (end - request->end < request->number + 2) {
		request->end = end;
		return PARTIAL;
	}
	request->words[request->count++] = (struct text){ request->end, request->number };
	request->end += request->number + 2;
	return WHOLE;
}

/* Finds the words of the first request in `text`, which is not empty. */
static __noinline enum parsed parse_request(struct request *request, const struct text *text)
{
	char *end = text->start + text->length;
	enum parsed parsed;

	request->end = text->start;
	request->count = 0;
	parsed = *text->start == '*' ? parse_header(request, end, '*') : UNUSUAL;
	request->announced = request->number;
	while (parsed == WHOLE && request->count != request->announced)
		parsed = parse_word(request, end);
	return parsed;
}

/* Whether the word is `name`, which has only small letters, in any case. */
static __always_inline bool is_word(const struct text *word, const char *name, __u64 length)
{
	char difference = 0;

	if (word->length != length)
		return false;
	for (__u64 index = 0; index < length; index++)
		difference |= (word->start[index] | ' ') ^ name[index];
	return !difference;
}

#define IS_WORD(word, literal) is_word(word, literal, sizeof(literal) - 1)

static __noinline __u64 count_digits(__u64 number)
{
	__u64 digits = 1;

	for (; number >= 10; number /= 10)
		digits++;
	return digits;
}

/* Ends a line with a number. */
static __noinline void append_number(struct buffer *replies, __u64 number)
{
	__u64 length = count_digits(number) + 2;
	char *next;

	if (!make_room(replies, length))
		return;
	replies->length += length;
	next = replies->start + replies->length;
	*--next = '\n';
	*--next = '\r';
	do
		*--next = '0' + number % 10;
	while (number /= 10);
}

/* Writes a line such as ":12\r\n". */
static __always_inline void reply_number(struct buffer *replies, char mark, __u64 number)
{
	if (make_room(replies, 1))
		replies->start[replies->length++] = mark;
	append_number(replies, number);
}

static __noinline void reply_string(struct buffer *replies, const char *string, __u64 length)
{
	reply_number(replies, '$', length);
	append(replies, string, length);
	APPEND(replies, "\r\n");
}
