/* The commands for sorted sets, with every option and every form of score. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>

#include "commands.h"

/* See score.h. */
static __s64 score_of(double number)
{
	double size = fabs(number);
	__s64 bits;

	memcpy(&bits, &size, sizeof(bits));
	return number < 0 ? -bits : bits;
}

static double number_of(__s64 score)
{
	__s64 bits = llabs(score);
	double size;

	memcpy(&size, &bits, sizeof(size));
	return score < 0 ? -size : size;
}

/* Leaves errno as strtod() does. */
static bool parse_double(const struct text *word, double *number)
{
	char *copy = strndup(word->start, word->length), *end;
	bool is_read;

	if (!copy)
		err(1, "cannot copy a score");
	errno = 0;
	*number = strtod(copy, &end);
	is_read = end == copy + word->length && !isnan(*number);
	free(copy);
	return is_read;
}

static bool parse_score(const struct text *word, double *number)
{
	return word->length && !isspace((__u8)*word->start) && parse_double(word, number) &&
	       !(errno == ERANGE && (isinf(*number) || *number == 0));
}

static const char *reply_score(struct call *call, __s64 score)
{
	char digits[32];

	return reply_text(call, digits, sprintf(digits, "%.17g", number_of(score)));
}

enum option { NX = 1, XX = 2, GT = 4, LT = 8, CH = 16, INCR = 32 };

static enum option option_of(const struct text *word)
{
	static const char *const names[] = { "nx", "xx", "gt", "lt", "ch", "incr" };

	for (unsigned index = 0; index < sizeof(names) / sizeof(*names); index++)
		if (is_word(word, names[index], strlen(names[index])))
			return 1 << index;
	return 0;
}

/* Returns null if all is well. */
static const char *fault_in_pairs(int options, const struct text *pairs, const struct text *end)
{
	double number;

	if (pairs == end || (end - pairs) % 2)
		return SYNTAX_ERROR;
	if (options & NX && options & XX)
		return "-ERR XX and NX options at the same time are not compatible\r\n";
	if (__builtin_popcount(options & (NX | GT | LT)) > 1)
		return "-ERR GT, LT, and/or NX options at the same time are not compatible\r\n";
	if (options & INCR && end - pairs > 2)
		return "-ERR INCR option supports a single increment-element pair\r\n";
	for (; pairs < end; pairs += 2)
		if (!parse_score(pairs, &number))
			return "-ERR value is not a valid float\r\n";
	return NULL;
}

static const char *add(struct call *call)
{
	struct text *pairs = &call->words[2], *end = call->words + call->count;
	struct key *key = find_key(&call->words[1]);
	int options = call->command->variant;
	const char *fault;
	__s64 counted = 0;

	for (; pairs < end && option_of(pairs); pairs++)
		options |= option_of(pairs);
	if ((fault = fault_in_pairs(options, pairs, end)))
		return fault;
	if (key && !key->set)
		return WRONG_TYPE;
	if (!(options & XX) && !(key = prepare_members(key, &call->words[1], pairs, end)))
		return OUT_OF_MEMORY;
	for (; key && pairs < end; pairs += 2) {
		struct member *member = find_member(key->set, &pairs[1]);
		double number, old;

		if (!member || (member->is_linked && options & NX))
			continue;
		parse_score(pairs, &number);
		if (member->is_linked) {
			old = number_of(member->score);
			if (options & INCR && isnan(number += old))
				return "-ERR resulting score is not a number (NaN)\r\n";
			if ((options & GT && number <= old) || (options & LT && number >= old))
				continue;
			counted += options & CH && number != old;
		} else {
			counted++;
		}
		set_score(key->set, member, score_of(number));
		if (options & INCR)
			return reply_score(call, member->score);
	}
	return options & INCR ? NIL : reply_integer(call, counted);
}

static const char *remove_members(struct call *call)
{
	struct key *key = find_key(&call->words[1]);
	__s64 removed = 0;

	if (key && !key->set)
		return WRONG_TYPE;
	for (__u64 index = 2; key && index < call->count; index++) {
		struct member *member = find_member(key->set, &call->words[index]);

		if (member) {
			unlink_member(key->set, member);
			remove_entry(&store->table, &member->entry);
			removed++;
		}
	}
	if (key && !key->set->size)
		remove_key(key);
	return reply_integer(call, removed);
}

static const char *measure(struct call *call)
{
	struct key *key = find_key(&call->words[1]);

	return key && !key->set ? WRONG_TYPE : reply_integer(call, key ? key->set->size : 0);
}

enum { SCORE, RANK, REVERSE_RANK };

static const char *describe_member(struct call *call)
{
	struct key *key = find_key(&call->words[1]);
	struct member *member = key && key->set ? find_member(key->set, &call->words[2]) : NULL;
	struct path path;
	__u64 rank;

	if (!member)
		return key && !key->set ? WRONG_TYPE : NIL;
	if (call->command->variant == SCORE)
		return reply_score(call, member->score);
	rank = find_path(key->set, member, &path);
	return reply_integer(call, call->command->variant == RANK ? rank : key->set->size - 1 - rank);
}

/* One end of a range: a rank, a score or a name. */
struct bound {
	__s64 number;
	struct text name;
	/* For names, -1 and 1 stand before and after them all. */
	int infinity;
	bool is_excluded;
};

enum form { REVERSE = 1, BY_SCORE = 2, BY_NAME = 4, BY_RANK = 8, WITH_SCORES = 16 };

/* Returns null if all is well. */
static const char *parse_bound(struct text word, int form, struct bound *bound)
{
	char mark = word.length ? *word.start : 0;
	double number;

	*bound = (struct bound){ .is_excluded = mark == '(' };
	if (form & BY_SCORE) {
		skip(&word, bound->is_excluded);
		if (!parse_double(&word, &number))
			return "-ERR min or max is not a float\r\n";
		bound->number = score_of(number);
	} else if (form & BY_NAME) {
		bound->infinity = IS(word, "+") - IS(word, "-");
		if (!bound->infinity && mark != '(' && mark != '[')
			return "-ERR min or max not valid string range item\r\n";
		skip(&word, 1);
		bound->name = word;
	} else if (!integer_of(&word, &bound->number)) {
		return NOT_AN_INTEGER;
	}
	return NULL;
}

static int compare_with(const struct member *member, const struct bound *bound, int form)
{
	if (form & BY_SCORE)
		return (member->score > bound->number) - (member->score < bound->number);
	if (bound->infinity)
		return -bound->infinity;
	return compare_names(member->entry.name, member->entry.length, bound->name.start, bound->name.length);
}

static __s64 count_below(struct sorted_set *set, const struct bound *bound, int form, bool or_equal)
{
	struct link *links = set->first;
	__s64 count = 0;

	for (__u64 level = set->height; level--;) {
		while (links[level].next && compare_with(links[level].next, bound, form) < or_equal) {
			count += links[level].span;
			links = links[level].next->links;
		}
	}
	return count;
}

/* Gives the first rank and the count, in the order of the reply. Returns null if all is well. */
static const char *find_range(struct call *call, int form, struct key *key, __s64 *first, __s64 *count)
{
	bool is_swapped = form & REVERSE && form & (BY_SCORE | BY_NAME);
	struct bound low, high;
	const char *fault;
	__s64 end;

	*first = *count = 0;
	if ((fault = parse_bound(call->words[2 + is_swapped], form, &low)) ||
	    (fault = parse_bound(call->words[3 - is_swapped], form, &high)))
		return fault;
	if (!key || !key->set)
		return key ? WRONG_TYPE : NULL;
	if (!(form & (BY_SCORE | BY_NAME))) {
		struct range range = { low.number, high.number };

		*count = clip(&range, key->set->size) ? range.last - range.first + 1 : 0;
		*first = range.first;
		return NULL;
	}
	*first = count_below(key->set, &low, form, low.is_excluded);
	end = count_below(key->set, &high, form, !high.is_excluded);
	*count = end > *first ? end - *first : 0;
	if (form & REVERSE)
		*first = key->set->size - end;
	return NULL;
}

static const char *count_range(struct call *call)
{
	__s64 first, count;
	const char *fault = find_range(call, BY_SCORE, find_key(&call->words[1]), &first, &count);

	return fault ? fault : reply_integer(call, count);
}

static void reply_members(struct call *call, int form, struct sorted_set *set, __u64 first, __u64 count)
{
	struct member *member = NULL;

	for (__u64 rank = first; rank < first + count; rank++) {
		if (form & REVERSE)
			member = member_at(set, set->size - 1 - rank);
		else
			member = member ? member->links[0].next : member_at(set, rank);
		reply_text(call, member->entry.name, member->entry.length);
		if (form & WITH_SCORES)
			reply_score(call, member->score);
	}
}

static const char *list_range(struct call *call)
{
	struct text *end = call->words + call->count;
	struct key *key = find_key(&call->words[1]);
	int form = call->command->variant;
	__s64 offset = 0, limit = -1, first, count;
	const char *fault;

	for (struct text *word = &call->words[4]; word < end; word++) {
		int choice = IS_WORD(word, "byscore") ? BY_SCORE : IS_WORD(word, "bylex") ? BY_NAME :
								   IS_WORD(word, "rev") * REVERSE;
		int rivals = choice == REVERSE ? REVERSE : BY_SCORE | BY_NAME;

		if (IS_WORD(word, "withscores")) {
			form |= WITH_SCORES;
		} else if (IS_WORD(word, "limit") && end - word > 2) {
			if (!integer_of(++word, &offset) || !integer_of(++word, &limit))
				return NOT_AN_INTEGER;
		} else if (choice && !call->command->variant && !(form & rivals)) {
			form |= choice;
		} else {
			return SYNTAX_ERROR;
		}
	}
	if (limit != -1 && !(form & (BY_SCORE | BY_NAME)))
		return "-ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX\r\n";
	if (form & WITH_SCORES && form & BY_NAME)
		return "-ERR syntax error, WITHSCORES not supported in combination with BYLEX\r\n";
	if ((fault = find_range(call, form, key, &first, &count)))
		return fault;
	if (form & (BY_SCORE | BY_NAME)) {
		offset = offset < 0 || offset > count ? count : offset;
		first += offset;
		count = limit >= 0 && limit < count - offset ? limit : count - offset;
	}
	reply_number(call->replies, '*', form & WITH_SCORES ? 2 * count : count);
	if (count)
		reply_members(call, form, key->set, first, count);
	return "";
}

const struct command sorted_set_commands[] = {
	{ "zadd", -4, add },
	{ "zincrby", 4, add, INCR },
	{ "zrem", -3, remove_members },
	{ "zcard", 2, measure },
	{ "zscore", 3, describe_member, SCORE },
	{ "zrank", 3, describe_member, RANK },
	{ "zrevrank", 3, describe_member, REVERSE_RANK },
	{ "zcount", 4, count_range },
	{ "zrange", -4, list_range },
	{ "zrevrange", -4, list_range, BY_RANK | REVERSE },
	{ "zrangebyscore", -4, list_range, BY_SCORE },
	{ "zrevrangebyscore", -4, list_range, BY_SCORE | REVERSE },
	{},
};
