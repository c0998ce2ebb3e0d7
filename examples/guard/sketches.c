/* A count-min sketch and a count sketch, allocated on first use.
 *
 * PUT adds the value to the key's count. GET gives the count-min estimate in the
 * low half of the value, and the count sketch's in the high half. DELETE forgets all.
 */
#include "request.h"

HEAP(4 << 20);

#define ROWS 3
#define COLUMN_BITS 11

struct sketches {
	__u32 count_min[ROWS][1 << COLUMN_BITS];
	__s32 count[ROWS][1 << COLUMN_BITS];
};

struct sketches *sketches;

static __u64 hash(__u64 key, int row)
{
	__u64 mixed = mix(key + row);

	return mix(mixed ^ mixed >> (29 + row));
}

static __u64 column(__u64 hash)
{
	return hash >> (64 - COLUMN_BITS);
}

static __s32 sign(__u64 hash)
{
	return (hash >> 32 & 2) - 1;
}

static enum status put(__u64 key, __u64 value)
{
	if (!sketches && !(sketches = heap_calloc(1, sizeof(*sketches))))
		return FULL;
	for (int row = 0; row < ROWS; row++) {
		__u64 hashed = hash(key, row);

		sketches->count_min[row][column(hashed)] += value;
		sketches->count[row][column(hashed)] += sign(hashed) * (__s32)value;
	}
	return DONE;
}

static enum status get(__u64 key, __u64 *value)
{
	__u32 least = -1;
	__s32 votes[ROWS];

	if (!sketches)
		return MISSING;
	for (int row = 0; row < ROWS; row++) {
		__u64 hashed = hash(key, row);

		if (sketches->count_min[row][column(hashed)] < least)
			least = sketches->count_min[row][column(hashed)];
		votes[row] = sign(hashed) * sketches->count[row][column(hashed)];
	}
	if (votes[0] > votes[1])
		SWAP(votes[0], votes[1]);
	if (votes[1] > votes[2])
		votes[1] = votes[0] > votes[2] ? votes[0] : votes[2];
	*value = (__u64)votes[1] << 32 | least;
	return DONE;
}

static enum status erase(__u64 key)
{
	heap_free(sketches);
	sketches = NULL;
	return DONE;
}

#include "serve.h"
