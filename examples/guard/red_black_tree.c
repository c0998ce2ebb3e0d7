/* A store in a red-black tree, with a sentinel for its leaves. */
#include "request.h"

HEAP(16 << 20);

struct node {
	struct node *child[2], *parent;
	__u64 key, value;
	int is_red;
};

struct node leaf;
struct node *root = &leaf;

static struct node *find(__u64 key)
{
	struct node *node = root;

	while (node != &leaf && node->key != key)
		node = node->child[key > node->key];
	return node;
}

static int side_of(struct node *node)
{
	return node == node->parent->child[1];
}

static void replace(struct node *old, struct node *new)
{
	if (old->parent == &leaf)
		root = new;
	else
		old->parent->child[side_of(old)] = new;
	new->parent = old->parent;
}

/* Moves `node` down to `side`, and its child on the other side up. */
static void rotate(struct node *node, int side)
{
	struct node *risen = node->child[!side], *moved = risen->child[side];

	node->child[!side] = moved;
	if (moved != &leaf)
		moved->parent = node;
	replace(node, risen);
	risen->child[side] = node;
	node->parent = risen;
}

static void mend_red_pair(struct node *node)
{
	while (node->parent->is_red) {
		struct node *parent = node->parent, *grandparent = parent->parent;
		int side = side_of(parent);
		struct node *uncle = grandparent->child[!side];

		grandparent->is_red = 1;
		if (uncle->is_red) {
			parent->is_red = uncle->is_red = 0;
			node = grandparent;
			continue;
		}
		if (side_of(node) != side) {
			rotate(parent, side);
			parent = node;
		}
		parent->is_red = 0;
		rotate(grandparent, !side);
		break;
	}
	root->is_red = 0;
}

/* The paths through `node` have one black node too few. */
static void mend_short_paths(struct node *node)
{
	while (node != root && !node->is_red) {
		struct node *parent = node->parent;
		int side = side_of(node);
		struct node *sibling = parent->child[!side];

		if (sibling->is_red) {
			sibling->is_red = 0;
			parent->is_red = 1;
			rotate(parent, side);
			sibling = parent->child[!side];
		}
		if (!sibling->child[0]->is_red && !sibling->child[1]->is_red) {
			sibling->is_red = 1;
			node = parent;
			continue;
		}
		if (!sibling->child[!side]->is_red) {
			sibling->is_red = 1;
			rotate(sibling, !side);
			sibling = parent->child[!side];
		}
		sibling->is_red = parent->is_red;
		parent->is_red = sibling->child[!side]->is_red = 0;
		rotate(parent, side);
		node = root;
	}
	node->is_red = 0;
}

static enum status get(__u64 key, __u64 *value)
{
	struct node *node = find(key);

	if (node == &leaf)
		return MISSING;
	*value = node->value;
	return DONE;
}

static enum status put(__u64 key, __u64 value)
{
	struct node **link = &root, *parent = &leaf, *node;

	while (*link != &leaf) {
		parent = *link;
		if (parent->key == key) {
			parent->value = value;
			return DONE;
		}
		link = &parent->child[key > parent->key];
	}
	node = heap_malloc(sizeof(*node));
	if (!node)
		return FULL;
	*node = (struct node){ { &leaf, &leaf }, parent, key, value, .is_red = 1 };
	*link = node;
	mend_red_pair(node);
	return DONE;
}

static enum status erase(__u64 key)
{
	struct node *node = find(key), *heir;

	if (node == &leaf)
		return MISSING;
	if (node->child[0] != &leaf && node->child[1] != &leaf) {
		struct node *successor = node->child[1];

		while (successor->child[0] != &leaf)
			successor = successor->child[0];
		node->key = successor->key;
		node->value = successor->value;
		node = successor;
	}
	heir = node->child[node->child[0] == &leaf];
	replace(node, heir);
	if (!node->is_red)
		mend_short_paths(heir);
	heap_free(node);
	return DONE;
}

#include "serve.h"
