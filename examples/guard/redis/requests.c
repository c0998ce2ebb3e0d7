/* Requests that only user space reads: long ones, malformed ones, and lines as people type them. */
#include <ctype.h>

#include "commands.h"

#define LONGEST_LINE 65536

static struct request *request;

static void make_room_for_words(void)
{
	__u64 capacity = request ? 2 * request->capacity : 16;

	request = realloc(request, sizeof(*request) + capacity * sizeof(struct text));
	if (!request)
		err(1, "cannot grow a request");
	request->capacity = capacity;
}

static struct request *refuse(struct session *session, const char *reason)
{
	reply_error(&session->replies, "Protocol error: %s", reason);
	session->is_over = true;
	return NULL;
}

/* The character after a backslash between double quotes. */
static char unescape(char **cursor, const char *end)
{
	static const char letters[] = "nrtba", meanings[] = "\n\r\t\b\a";
	char *next = (*cursor)++, *letter = memchr(letters, *next, sizeof(letters) - 1);

	if (*next == 'x' && end - next > 2 && isxdigit((__u8)next[1]) && isxdigit((__u8)next[2])) {
		*cursor += 2;
		return strtol((char[]){ next[1], next[2], 0 }, NULL, 16);
	}
	return letter ? meanings[letter - letters] : *next;
}

/* Takes the quotes off a word, in place. Returns false if they are unbalanced. */
static bool unquote(char **cursor, const char *end, struct text *word)
{
	char *next = *cursor, quote = 0;

	*word = (struct text){ next, 0 };
	while (next < end && (quote || (*next != ' ' && *next != '\t' && *next != '\r'))) {
		char letter = *next++;

		if (quote && letter == quote) {
			*cursor = next;
			return next == end || isspace((__u8)*next);
		}
		if (!quote && (letter == '"' || letter == '\'')) {
			quote = letter;
			continue;
		}
		if (letter == '\\' && next < end && (quote == '"' || (quote && *next == quote)))
			letter = unescape(&next, end);
		word->start[word->length++] = letter;
	}
	*cursor = next;
	return !quote;
}

static struct request *read_line(struct text *text, struct session *session)
{
	char *next = text->start, *end = memchr(next, '\n', text->length);

	if (!end)
		return text->length > LONGEST_LINE ? refuse(session, "too big inline request") : NULL;
	request->end = end + 1;
	for (;;) {
		while (next < end && isspace((__u8)*next))
			next++;
		if (next == end)
			return request;
		if (request->count == request->capacity)
			make_room_for_words();
		if (!unquote(&next, end, &request->words[request->count++]))
			return refuse(session, "unbalanced quotes in request");
	}
}

/* The request stops at a header that is malformed, or is not whole. */
static struct request *read_odd_header(struct text *text, struct session *session)
{
	char *line = request->end, reason[] = "expected '$', got '?'";
	__u64 left = text->start + text->length - line;
	char *end = memchr(line, '\r', left);
	bool is_first = line == text->start;

	if (!end && left > LONGEST_LINE)
		return refuse(session, is_first ? "too big mbulk count string" : "too big bulk count string");
	if (!end || end + 1 == line + left)
		return NULL;
	if (is_first) {
		/* A negative count means no words. */
		request->end = end + 2;
		if (parse_integer(line + 1, end - line - 1, &request->number) && request->number < 0)
			return request;
		return refuse(session, "invalid multibulk length");
	}
	*strchr(reason, '?') = *line;
	return refuse(session, *line == '$' ? "invalid bulk length" : reason);
}

struct request *read_request(struct text *text, struct session *session)
{
	enum parsed parsed;

	if (!request)
		make_room_for_words();
	while ((parsed = parse_request(request, text)) == TOO_MANY_WORDS)
		make_room_for_words();
	if (parsed == WHOLE)
		return request;
	return *text->start == '*' ? read_odd_header(text, session) : read_line(text, session);
}
