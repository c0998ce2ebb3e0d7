/* A store in a skip list. */
#include "request.h"

HEAP(16 << 20);

#define LEVELS 12

struct tower {
	__u64 key, value;
	/* Only as many as the tower is high are allocated. */
	struct tower *next[LEVELS];
};

struct tower start;
static __u64 seed = 1;

/* One tower in four rises to the next level. */
static int random_height(void)
{
	int height = 1;

	seed = mix(seed) + 1;
	for (__u64 bits = seed >> 32; height < LEVELS && bits % 4 == 0; bits /= 4)
		height++;
	return height;
}

static struct tower *last_before(struct tower *tower, int level, __u64 key)
{
	while (tower->next[level] && tower->next[level]->key < key)
		tower = tower->next[level];
	return tower;
}

/* Notes where the search leaves each level, and returns the key's tower. */
static struct tower *search(__u64 key, struct tower **path)
{
	struct tower *tower = &start;

	for (int level = LEVELS - 1; level >= 0; level--)
		path[level] = tower = last_before(tower, level, key);
	tower = tower->next[0];
	return tower && tower->key == key ? tower : NULL;
}

static enum status get(__u64 key, __u64 *value)
{
	struct tower *tower = &start;

	for (int level = LEVELS - 1; level >= 0; level--)
		tower = last_before(tower, level, key);
	tower = tower->next[0];
	if (!tower || tower->key != key)
		return MISSING;
	*value = tower->value;
	return DONE;
}

static enum status put(__u64 key, __u64 value)
{
	struct tower *path[LEVELS], *tower = search(key, path);

	if (!tower) {
		int height = random_height();

		tower = heap_malloc(offsetof(struct tower, next) + height * sizeof(tower));
		if (!tower)
			return FULL;
		tower->key = key;
		for (int level = 0; level < LEVELS && level < height; level++) {
			tower->next[level] = path[level]->next[level];
			path[level]->next[level] = tower;
		}
	}
	tower->value = value;
	return DONE;
}

static enum status erase(__u64 key)
{
	struct tower *path[LEVELS], *tower = search(key, path);

	if (!tower)
		return MISSING;
	for (int level = 0; level < LEVELS && path[level]->next[level] == tower; level++)
		path[level]->next[level] = tower->next[level];
	heap_free(tower);
	return DONE;
}

#include "serve.h"
