/* A skip list in the order of scores and then of names. Its links count what they skip, which gives ranks. */
#pragma once

#include "table.h"

#define LEVELS 12

struct link {
	struct member *next;
	/* How many ranks further on that is. */
	__u64 span;
};

struct member {
	struct entry entry;
	/* See score.h. */
	__s64 score;
	/* A member is in the table before it has a place in the list. */
	__u32 is_linked;
	__u32 height;
	/* As many as it is high, and then its name. */
	struct link links[];
};

struct sorted_set {
	__u64 size, height;
	struct sorted_set *next_discarded;
	struct link first[LEVELS];
};

/* On each level, the last link before a place, and how many members come before that link's end. */
struct path {
	struct link *links[LEVELS];
	__u64 ranks[LEVELS];
};

static __always_inline int compare_names(const char *first, __u64 first_length, const char *second,
					 __u64 second_length)
{
	int order = memcmp(first, second, first_length < second_length ? first_length : second_length);

	return order ? order : (first_length > second_length) - (first_length < second_length);
}

static __always_inline bool precedes(const struct member *first, const struct member *second)
{
	if (first->score != second->score || first == second)
		return first->score < second->score;
	return compare_names(first->entry.name, first->entry.length, second->entry.name, second->entry.length) < 0;
}

/* Returns the member's rank, from zero. */
static __noinline __u64 find_path(struct sorted_set *set, const struct member *member, struct path *path)
{
	struct link *links = set->first;
	__u64 rank = 0;

	for (__u64 level = set->height; level--;) {
		while (links[level].next && precedes(links[level].next, member)) {
			rank += links[level].span;
			links = links[level].next->links;
		}
		path->links[level] = &links[level];
		path->ranks[level] = rank;
	}
	return rank;
}

static __noinline void link_member(struct sorted_set *set, struct member *member)
{
	struct path path;
	__u64 rank;

	if (set->height < member->height)
		set->height = member->height;
	rank = find_path(set, member, &path);
	for (__u64 level = 0; level < set->height; level++) {
		struct link *before = path.links[level];
		__u64 skipped = rank - path.ranks[level];

		if (level < member->height) {
			member->links[level] = (struct link){ before->next, before->span - skipped };
			*before = (struct link){ member, skipped + 1 };
		} else {
			before->span++;
		}
	}
	member->is_linked = true;
	set->size++;
}

static __noinline void unlink_member(struct sorted_set *set, struct member *member)
{
	struct path path;

	find_path(set, member, &path);
	for (__u64 level = 0; level < set->height; level++) {
		struct link *before = path.links[level];

		if (level < member->height) {
			struct link *after = &member->links[level];

			*before = (struct link){ after->next, before->span + after->span };
		}
		before->span--;
	}
	member->is_linked = false;
	set->size--;
}

static __noinline void set_score(struct sorted_set *set, struct member *member, __s64 score)
{
	if (member->is_linked && member->score == score)
		return;
	if (member->is_linked)
		unlink_member(set, member);
	member->score = score;
	link_member(set, member);
}

/* The rank counts from zero, and is less than the size. */
static __noinline struct member *member_at(struct sorted_set *set, __u64 rank)
{
	struct link *links = set->first;

	for (__u64 level = set->height; level--;) {
		while (links[level].next && links[level].span <= rank) {
			rank -= links[level].span;
			links = links[level].next->links;
		}
	}
	return links[0].next;
}

struct range {
	__s64 first, last;
};

/* Turns indices, which may count from the end, into ranks. Returns false if no member lies between. */
static __noinline bool clip(struct range *range, __s64 size)
{
	if (range->first < 0)
		range->first = range->first < -size ? 0 : range->first + size;
	if (range->last < 0)
		range->last += size;
	else if (range->last >= size)
		range->last = size - 1;
	return range->first <= range->last;
}
