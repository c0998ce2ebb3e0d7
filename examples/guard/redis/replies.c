/* Replies that only user space gives. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>

#include "commands.h"

const char *reply_error(struct buffer *replies, const char *format, ...)
{
	va_list arguments;
	char *message;

	va_start(arguments, format);
	if (vasprintf(&message, format, arguments) < 0)
		err(1, "cannot word an error");
	va_end(arguments);
	/* It may quote the client, and must stay one line. */
	for (char *next = message; (next = strpbrk(next, "\r\n"));)
		*next = ' ';
	APPEND(replies, "-ERR ");
	append(replies, message, strlen(message));
	APPEND(replies, "\r\n");
	free(message);
	return "";
}

const char *reply_wrong_arity(struct call *call)
{
	return reply_error(call->replies, "wrong number of arguments for '%s' command", call->command->name);
}

const char *reply_integer(struct call *call, __s64 number)
{
	append(call->replies, ":-", 1 + (number < 0));
	append_number(call->replies, number < 0 ? -(__u64)number : (__u64)number);
	return "";
}

const char *reply_text(struct call *call, const char *start, __u64 length)
{
	reply_string(call->replies, start, length);
	return "";
}
