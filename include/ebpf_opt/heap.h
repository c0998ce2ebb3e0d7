/* A heap and locks for eBPF programs that go through `ebpf-opt guard`.
 *
 *     #include <bpf/bpf_helpers.h>
 *     #include <ebpf_opt/heap.h>
 *
 *     HEAP(1 << 20);
 *
 *     struct node *node = heap_malloc(sizeof(*node));
 *
 * Compiled for any other machine, HEAP() is a static array, so that the same
 * source can be tested natively. A loader calls heap_attach() instead.
 */
#ifndef EBPF_OPT_HEAP_H
#define EBPF_OPT_HEAP_H

/* The version of the structures below, which user space shares. */
#define HEAP_LAYOUT_VERSION 1

#define HEAP__INLINE static inline __attribute__((always_inline, unused))
#define HEAP__CALLED static __attribute__((noinline, unused))
#define HEAP__READ(word) (*(volatile heap__word *)&(word))

typedef unsigned long long heap__word;

/* Changes a word that still is as it was seen. */
HEAP__INLINE int heap__exchange(heap__word *word, heap__word seen, heap__word changed)
{
	heap__word found = __sync_val_compare_and_swap(word, seen, changed);

#ifdef __bpf__
	/* Or clang makes a flag of the comparison, and branches twice. */
	__asm__("" : "+r"(found));
#endif
	return found == seen;
}

/* Zero is unlocked. A lock may be a global variable or lie in the heap. */
typedef struct heap_lock {
	heap__word held;
} heap_lock_t;

/* Returns 1 if it took the lock, and 0 if another holds it. */
HEAP__INLINE int heap_trylock(heap_lock_t *lock)
{
	return !HEAP__READ(lock->held) && heap__exchange(&lock->held, 0, 1);
}

/* Waiting burns fuel. Where user space may hold the lock, use heap_trylock(). */
HEAP__INLINE void heap_lock(heap_lock_t *lock)
{
	while (!heap_trylock(lock))
		;
}

HEAP__INLINE void heap_unlock(heap_lock_t *lock)
{
	/* The exchange is eBPF's barrier; the rest is for compilers and native code. */
#ifdef __bpf__
	__asm__ volatile("" ::: "memory");
	__sync_lock_test_and_set(&lock->held, 0);
#else
	__sync_lock_release(&lock->held);
#endif
}

/* Vouches that a number from outside, such as a probe's argument, is a heap pointer.
 * guard refuses to follow one that may be an address in the kernel or a process.
 */
HEAP__INLINE void *heap_pointer(unsigned long number)
{
#ifdef __bpf__
	__asm__("%0 ^= 0" : "+r"(number));
#endif
	return (void *)number;
}

#ifdef __bpf__
/* The C library's string functions. guard adds their code, and inlines small fixed sizes.
 *
 * They are overloads that take any arguments, so that a program's own function or declaration of
 * the same name, before or after this header, is always the better match. The static overload
 * keeps clang from declaring its built-in, which it cannot compile for a size that varies.
 */
#define HEAP__LIBRARY(result, name)                                                \
	static void name(struct heap_lock) __attribute__((overloadable, unused));  \
	result name(...) __asm__(#name) __attribute__((overloadable))

#ifndef memcpy
HEAP__LIBRARY(void *, memcpy);
#endif
#ifndef memmove
HEAP__LIBRARY(void *, memmove);
#endif
#ifndef memset
HEAP__LIBRARY(void *, memset);
#endif
#ifndef memchr
HEAP__LIBRARY(void *, memchr);
#endif
#ifndef memcmp
HEAP__LIBRARY(int, memcmp);
#endif
#ifndef bcmp
HEAP__LIBRARY(int, bcmp);
#endif
#ifndef strcmp
HEAP__LIBRARY(int, strcmp);
#endif
#ifndef strncmp
HEAP__LIBRARY(int, strncmp);
#endif
#ifndef strcasecmp
HEAP__LIBRARY(int, strcasecmp);
#endif
#ifndef strncasecmp
HEAP__LIBRARY(int, strncasecmp);
#endif
#ifndef strlen
HEAP__LIBRARY(unsigned long, strlen);
#endif
#ifndef strnlen
HEAP__LIBRARY(unsigned long, strnlen);
#endif
#ifndef strchr
HEAP__LIBRARY(char *, strchr);
#endif
#ifndef strrchr
HEAP__LIBRARY(char *, strrchr);
#endif
#ifndef strstr
HEAP__LIBRARY(char *, strstr);
#endif
#ifndef strcpy
HEAP__LIBRARY(char *, strcpy);
#endif
#ifndef stpcpy
HEAP__LIBRARY(char *, stpcpy);
#endif
#ifndef strncpy
HEAP__LIBRARY(char *, strncpy);
#endif
#ifndef strcat
HEAP__LIBRARY(char *, strcat);
#endif
#ifndef strncat
HEAP__LIBRARY(char *, strncat);
#endif
#endif

/* The allocator takes no lock, so a thread that is preempted in it holds up nobody.
 *
 * A block is one word and then the caller's bytes, in units of 16 bytes. The word is HEAP__IN_USE
 * plus the size class; or the position of the next block in the class's free list, under the
 * list's length. Positions count bytes from the allocator, and zero ends a list.
 *
 * The lists only keep blocks at hand. When one grows long, or fresh memory is used up, its blocks
 * become loose: their units are marked in a bitmap, where neighbours form runs that serve any size.
 *
 * guard knows the functions that are not inlined by their names, and has each verified only once.
 */
#define HEAP__CLASSES 96
#define HEAP__IN_USE 0x7573656400000000ULL
#define HEAP__POSITION 0xffffffffULL
#define HEAP__LARGEST (256UL << 20)
/* The largest size whose class takes no loop to find. */
#define HEAP__SMALL 120
/* The bitmap's words in a chunk, and those that are searched where the last search ended. */
#define HEAP__CHUNK 256
#define HEAP__NEARBY 16

struct heap_allocator {
	/* A position, under a count of changes that tells a reused block from its old self. */
	heap__word free[HEAP__CLASSES];
	/* The positions between which nothing has been handed out yet. If `end` is an odd multiple
	 * of 8, there follow the word at which the last search ended, and the bitmap's chunks.
	 */
	heap__word next, end;
};

#ifdef __bpf__
extern struct heap_allocator heap_allocator;

/* Declares the object's heap. The size is rounded up to a power of two. */
#define HEAP(bytes)                                                                \
	_Static_assert((bytes) > 0 && (bytes) <= HEAP__LARGEST,                    \
		       "a heap holds up to 256 MiB");                              \
	const heap__word heap_with_bitmap[2]                                       \
		__attribute__((section(".heap"), used)) = { HEAP_LAYOUT_VERSION,   \
							    (bytes) };             \
	struct heap_allocator heap_allocator
#define HEAP__ALLOCATOR (&heap_allocator)
#else
extern struct heap_allocator *heap_allocator;

#define HEAP(bytes)                                                                \
	static struct {                                                            \
		struct heap_allocator allocator;                                   \
		char blocks[bytes], bitmap[(bytes) / 127 + 64];                    \
	} __attribute__((aligned(64))) heap__memory;                               \
	__attribute__((constructor)) static void heap__start(void)                 \
	{                                                                          \
		heap_allocator = &heap__memory.allocator;                          \
		heap_allocator->next = sizeof(*heap_allocator) + 8;                \
		heap_allocator->end = heap_allocator->next + (bytes) / 16 * 16;    \
	}                                                                          \
	struct heap_allocator *heap_allocator
#define HEAP__ALLOCATOR heap_allocator
#endif

/* A program's frames share 512 bytes. These keep compilers from filling ours with what loops reuse. */
#define HEAP__END HEAP__READ(HEAP__ALLOCATOR->end)
#define HEAP__ANEW(variable) __asm__ volatile("" : "+r"(variable))

HEAP__INLINE heap__word *heap__block(heap__word position)
{
	return (heap__word *)((unsigned long)HEAP__ALLOCATOR + position);
}

HEAP__INLINE heap__word heap__least(heap__word one, heap__word other)
{
	return one < other ? one : other;
}

/* One class for each of the first eight sizes, then four for each doubling. */
HEAP__INLINE heap__word heap__class_of(heap__word size)
{
	heap__word units = (size + 7) / 16, doublings = 0;

	for (; units >= 8; units /= 2)
		doublings++;
	return doublings * 4 + units;
}

HEAP__INLINE heap__word heap__units_of(heap__word size_class)
{
	return size_class < 8 ? size_class + 1 : (size_class % 4 + 5) << (size_class / 4 - 1);
}

/* A list that is longer takes no more blocks, so that emptying them all takes a bounded time. */
HEAP__INLINE heap__word heap__longest_list(heap__word size_class)
{
	return 65536 >> size_class / 4;
}

/* Puts `low` in the lower half of a word that still is as it was seen, and counts the change. */
HEAP__INLINE int heap__change(heap__word *word, heap__word seen, heap__word low)
{
	heap__word changed = (seen | HEAP__POSITION) + 1 + (low & HEAP__POSITION);

	return heap__exchange(word, seen, changed);
}

/* Takes the first block off a list that was `seen` so. Returns its position, or zero. */
HEAP__INLINE heap__word heap__pop(heap__word *list, heap__word seen)
{
	heap__word position = seen & HEAP__POSITION;

	return position && heap__change(list, seen, HEAP__READ(*heap__block(position))) ? position : 0;
}

/* Returns 1, or 0 if the list changed meanwhile, or -1 if it has more than `longest` blocks. */
HEAP__INLINE int heap__push(heap__word *list, heap__word *block, heap__word longest)
{
	heap__word seen = HEAP__READ(*list), first = seen & HEAP__POSITION;
	heap__word length = first ? HEAP__READ(*heap__block(first)) >> 32 : 0;

	if (length > longest)
		return -1;
	HEAP__READ(*block) = (length + 1) << 32 | first;
	return heap__change(list, seen, (unsigned long)block - (unsigned long)HEAP__ALLOCATOR);
}

HEAP__INLINE heap__word heap__reuse(heap__word size_class)
{
	heap__word *list, seen;

	/* With the mask, the verifier need not count along in a loop over the classes. */
	HEAP__ANEW(size_class);
	list = &HEAP__ALLOCATOR->free[size_class & 127];
	do
		seen = HEAP__READ(*list);
	while (seen & HEAP__POSITION && !heap__pop(list, seen));
	return seen & HEAP__POSITION;
}

HEAP__INLINE heap__word heap__carve(heap__word bytes)
{
	struct heap_allocator *allocator = HEAP__ALLOCATOR;
	heap__word position;

	do {
		position = HEAP__READ(allocator->next);
		if (position + bytes > allocator->end)
			return 0;
	} while (!heap__exchange(&allocator->next, position, position + bytes));
	return position;
}

/* A heap that was laid out for an earlier header has none, and its blocks never merge. */
HEAP__INLINE int heap__has_bitmap(void)
{
	return HEAP__END & 8;
}

/* The word before each chunk: a count of changes, over a number of units that no run which
 * touches the chunk has. That is zero until a search has failed there.
 */
HEAP__INLINE heap__word *heap__ceiling(heap__word word)
{
	return heap__block(HEAP__END) + 1 + word / HEAP__CHUNK * (HEAP__CHUNK + 1);
}

HEAP__INLINE heap__word *heap__bitmap(heap__word word)
{
	return heap__block(HEAP__END) + 2 + word / HEAP__CHUNK + word;
}

/* The bits for the units from `unit` to before `end`, in the word of the first. */
HEAP__INLINE heap__word heap__bits(heap__word unit, heap__word end)
{
	return ~0ULL >> (64 - heap__least(end - unit, 64)) << unit % 64;
}

HEAP__INLINE void heap__loosen_bits(heap__word word, heap__word bits)
{
	heap__word *ceiling = heap__ceiling(word);

	__sync_fetch_and_or(heap__bitmap(word), bits);
	/* Whoever foils the second try has read the ceiling after the first, and so sees the bits. */
	if (!heap__change(ceiling, HEAP__READ(*ceiling), 0))
		heap__change(ceiling, HEAP__READ(*ceiling), 0);
}

HEAP__CALLED void heap__loosen(heap__word unit, heap__word end)
{
	for (; unit < end; unit = (unit | 63) + 1)
		heap__loosen_bits(unit / 64, heap__bits(unit, end));
}

HEAP__INLINE void heap__loosen_lists(void)
{
	heap__word size_class = 0, taken = 0, unit;

	while (size_class < HEAP__CLASSES)
		if (taken++ <= heap__longest_list(size_class) && (unit = heap__reuse(size_class) / 16))
			heap__loosen(unit, unit + heap__units_of(size_class));
		else
			size_class++, taken = 0;
}

/* All ones if `one` is less, for numbers below 2^63. Every branch in a search doubles the verifier's work. */
HEAP__INLINE heap__word heap__if_less(heap__word one, heap__word other)
{
	heap__word mask = (long long)(one - other) >> 63;

	HEAP__ANEW(mask);
	return mask;
}

/* A word of the bitmap, with the fresh units and all after them. */
HEAP__INLINE heap__word heap__unused(heap__word word)
{
	heap__word fresh = HEAP__READ(HEAP__ALLOCATOR->next) / 16;

	return HEAP__READ(*heap__bitmap(word)) | heap__if_less(fresh / 64, word) |
	       (heap__if_less(fresh / 64, word + 1) & ~0ULL << fresh % 64);
}

HEAP__INLINE heap__word heap__count_ones(heap__word bits)
{
	bits -= bits >> 1 & 0x5555555555555555;
	/* Or clang looks the count up in a table, which would change what lies where in the heap. */
	HEAP__ANEW(bits);
	bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
	return ((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

HEAP__INLINE heap__word heap__trailing_ones(heap__word bits)
{
	return heap__count_ones(bits & ~(bits + 1));
}

HEAP__INLINE heap__word heap__leading_ones(heap__word bits)
{
	heap__word rest = ~bits;

	rest |= rest >> 1, rest |= rest >> 2, rest |= rest >> 4;
	rest |= rest >> 8, rest |= rest >> 16, rest |= rest >> 32;
	return 64 - heap__count_ones(rest);
}

/* The bits at which `units` ones start, for up to 64. Each step halves what is left to check. */
HEAP__INLINE heap__word heap__starts(heap__word bits, heap__word units)
{
	bits &= bits >> units / 2, bits &= bits >> (units + 1) / 4, bits &= bits >> (units + 3) / 8;
	bits &= bits >> (units + 7) / 16, bits &= bits >> (units + 15) / 32;
	return bits & bits >> (units + 31) / 64;
}

HEAP__INLINE heap__word heap__if_room(heap__word unit, heap__word units)
{
	return unit + units <= HEAP__END / 16 ? unit : 0;
}

/* The first unit of the first run of `units` in the words from `word` to before `end`, or zero. */
HEAP__CALLED heap__word heap__find(heap__word units, heap__word word, heap__word end)
{
	heap__word run = 0, ahead, bits, starts;

	for (end = heap__least(end, HEAP__END / 1024 + 1); word < end; word++) {
		HEAP__ANEW(units);
		/* A run that starts before the word ahead would fill it. */
		ahead = word + units / 64 - 1;
		if (!run && units >= 128) {
			if (ahead >= end)
				break;
			if (~heap__unused(ahead))
				word = ahead;
		}
		bits = heap__unused(word);
		if (run + heap__trailing_ones(bits) >= units)
			return heap__if_room(word * 64 - run, units);
		if (units < 64 && (starts = heap__starts(bits, units)))
			return heap__if_room(word * 64 + heap__trailing_ones(~starts), units);
		run = (run & heap__if_less(63, heap__leading_ones(bits))) + heap__leading_ones(bits);
	}
	return 0;
}

/* As heap__find(), in every chunk whose ceiling allows it. What is longer than one takes one sweep. */
HEAP__INLINE heap__word heap__search(heap__word units)
{
	heap__word word, margin, seen, unit;

	if (units > HEAP__CHUNK * 64)
		return heap__find(units, 0, -1);
	for (word = 0; word <= HEAP__END / 1024; word += HEAP__CHUNK) {
		HEAP__ANEW(units);
		seen = HEAP__READ(*heap__ceiling(word));
		if ((seen & HEAP__POSITION) - 1 < units)
			continue;
		margin = units / 64 + 1;
		if ((unit = heap__find(units, word - heap__least(word, margin), word + HEAP__CHUNK + margin)))
			return unit;
		heap__change(heap__ceiling(word), seen, units);
	}
	return 0;
}

/* Takes the units from `unit` to before `end`, up to one that another has. Returns how far it got. */
HEAP__CALLED heap__word heap__claim(heap__word unit, heap__word end)
{
	heap__word next = HEAP__READ(HEAP__ALLOCATOR->next), loose = heap__least(end, next / 16);
	heap__word at, bits, taken;

	for (at = unit; at < loose; at = (at | 63) + 1) {
		bits = heap__bits(at, loose);
		taken = __sync_fetch_and_and(heap__bitmap(at / 64), ~bits) & bits;
		if (taken != bits) {
			heap__loosen_bits(at / 64, taken);
			return at;
		}
	}
	if (loose < end && !heap__exchange(&HEAP__ALLOCATOR->next, next, end * 16 + 8))
		return loose;
	return end;
}

/* The position of a run of `units` that is now the caller's, or zero. */
HEAP__INLINE heap__word heap__recover(heap__word units)
{
	heap__word word = HEAP__READ(*heap__block(HEAP__END)), unit = 0, reached;

	if (units > HEAP__END / 16)
		return 0;
	/* A large block would waste much in the middle of a run. */
	if (units < HEAP__END / 16 / 32)
		unit = heap__find(units, word, word + units / 64 + HEAP__NEARBY);
	while (!unit || (reached = heap__claim(unit, unit + units)) != unit + units) {
		if (unit)
			heap__loosen(unit, reached);
		heap__loosen_lists();
		HEAP__ANEW(units);
		if (!(unit = heap__search(units)))
			return 0;
	}
	HEAP__READ(*heap__block(HEAP__END)) = reached / 64;
	return unit * 16 + 8;
}

HEAP__INLINE void *heap__hand_out(heap__word position, heap__word size_class)
{
	*heap__block(position) = HEAP__IN_USE + size_class;
	return heap__block(position) + 1;
}

HEAP__CALLED void *heap__obtain(heap__word size)
{
	heap__word size_class, units, position;

	if (size >= HEAP__LARGEST)
		return 0;
	size_class = heap__class_of(size);
	units = heap__units_of(size_class);
	if (!(position = heap__reuse(size_class)) && !(position = heap__carve(units * 16))) {
		if (heap__has_bitmap())
			position = heap__recover(units);
		else /* A free block of a larger class must do. */
			while (++size_class < HEAP__CLASSES && !(position = heap__reuse(size_class)))
				HEAP__ANEW(size_class);
	}
	return position ? heap__hand_out(position, size_class) : 0;
}

HEAP__CALLED void heap__give_back(heap__word *block, heap__word size_class)
{
	heap__word *list = &HEAP__ALLOCATOR->free[size_class & 127];
	heap__word unit = ((unsigned long)block - (unsigned long)HEAP__ALLOCATOR) / 16;
	heap__word longest = heap__has_bitmap() ? heap__longest_list(size_class) : HEAP__POSITION;
	int pushed;

	while (!(pushed = heap__push(list, block, longest)))
		;
	if (pushed < 0) {
		HEAP__READ(*block) = 0;
		heap__loosen(unit, unit + heap__units_of(size_class));
	}
}

/* Returns `size` bytes, aligned to 16, or null if the heap is full. */
HEAP__INLINE void *heap_malloc(unsigned long size)
{
	heap__word size_class, position, *list;

	if (size <= HEAP__SMALL) {
		size_class = (size + 7) / 16;
		list = &HEAP__ALLOCATOR->free[size_class];
		if (__builtin_expect(!!(position = heap__pop(list, HEAP__READ(*list))), 1))
			return heap__hand_out(position, size_class);
	}
	return heap__obtain(size);
}

/* As heap_malloc(), for `count` zeroed elements. Zeroing burns a unit of fuel for 16 bytes. */
HEAP__INLINE void *heap_calloc(unsigned long count, unsigned long size)
{
	unsigned long bytes = count * size, units = (bytes + 7) / 16;
	volatile heap__word *word;
	void *memory;

	if ((count | size) >= HEAP__LARGEST || !(memory = heap_malloc(bytes)))
		return 0;
	for (word = (heap__word *)memory; units; units--, word += 2)
		word[0] = 0, word[1] = 0;
	word[0] = 0;
	__asm__ volatile("" ::: "memory");
	return memory;
}

/* Takes back what heap_malloc() gave. Ignores null, and a block that is already free. */
HEAP__INLINE void heap_free(void *memory)
{
	heap__word *block, size_class;

	if (!memory)
		return;
	block = (heap__word *)memory - 1;
	size_class = *block - HEAP__IN_USE;
	if (size_class < HEAP__CLASSES &&
	    heap__push(&HEAP__ALLOCATOR->free[size_class], block, heap__longest_list(size_class)) != 1)
		heap__give_back(block, size_class);
}

/* As realloc(): moves the bytes to a block of `size`. If that fails, the old block stays as it is. */
HEAP__INLINE void *heap_realloc(void *memory, unsigned long size)
{
	volatile heap__word *from = (heap__word *)memory, *to;
	heap__word size_class, room = 0, units;
	void *moved;

	if (memory) {
		size_class = from[-1] - HEAP__IN_USE;
		if (size_class >= HEAP__CLASSES)
			return 0;
		room = heap__units_of(size_class) * 16 - 8;
		if (size <= room && room - size <= size + HEAP__SMALL)
			return memory;
	}
	if (!(moved = heap_malloc(size)) || !memory)
		return moved || size > room ? moved : memory;
	__asm__ volatile("" ::: "memory");
	units = (heap__least(size, room) + 7) / 16;
	for (to = (heap__word *)moved; units; units--, from += 2, to += 2)
		to[0] = from[0], to[1] = from[1];
	to[0] = from[0];
	__asm__ volatile("" ::: "memory");
	heap_free(memory);
	return moved;
}

#if defined(__linux__) && !defined(__bpf__)
#include <errno.h>
#include <sched.h>
#include <sys/mman.h>

/* The map `.data.guard`. The heap's first contents follow it. */
struct heap_control {
	heap__word version, cancelled, cancellations, cancelled_line, fuel, zero;
	heap__word address, bytes, stamp, offset, allocator, image_address, image_bytes;
};

#define HEAP__MAGIC 0x6761726400000000ULL
/* The heap's stamp lies this many bytes before it, at `offset` in its map. */
#define HEAP__FRONT 65536
#define HEAP__FILLING 1

HEAP__INLINE int heap__prepare(const struct heap_control *control, heap__word *stamp)
{
	const heap__word *image = (const heap__word *)(control + 1);
	heap__word *words = (heap__word *)control->image_address, index;

	if (!__sync_val_compare_and_swap(stamp, 0, HEAP__FILLING)) {
		/* A word that the loader has written keeps its value. */
		for (index = 0; index < control->image_bytes / 8; index++)
			__sync_val_compare_and_swap(&words[index], 0, image[index]);
		__atomic_store_n(stamp, control->stamp, __ATOMIC_RELEASE);
	}
	while (__atomic_load_n(stamp, __ATOMIC_ACQUIRE) == HEAP__FILLING)
		sched_yield();
	return HEAP__READ(*stamp) == control->stamp;
}

/* Maps a loaded object's heap at its own address, given the maps `.data.guard` and
 * `.bss`. Its pointers, its locks and the functions above then work in this process,
 * which defines `struct heap_allocator *heap_allocator;` in place of HEAP().
 * Returns 0, or -1 and sets errno.
 */
HEAP__CALLED int heap_attach(int control_map, int heap_map)
{
	struct heap_control *control, copy;
	heap__word *stamp, *wanted;
	int error = EINVAL;

	control = (struct heap_control *)mmap(0, sizeof(copy), PROT_READ, MAP_SHARED, control_map, 0);
	if (control == MAP_FAILED)
		return -1;
	copy = *control;
	munmap(control, sizeof(copy));
	if (copy.version != HEAP__MAGIC + HEAP_LAYOUT_VERSION || !copy.bytes)
		return errno = EINVAL, -1;
	control = (struct heap_control *)mmap(0, sizeof(copy) + copy.image_bytes, PROT_READ, MAP_SHARED,
					      control_map, 0);
	if (control == MAP_FAILED)
		return -1;
	wanted = (heap__word *)(copy.address - HEAP__FRONT);
	stamp = (heap__word *)mmap(wanted, HEAP__FRONT + copy.bytes, PROT_READ | PROT_WRITE, MAP_SHARED,
				   heap_map, copy.offset);
	if (stamp != wanted)
		error = stamp == MAP_FAILED ? errno : EEXIST;
	else if (heap__prepare(control, stamp))
		error = 0;
	munmap(control, sizeof(copy) + copy.image_bytes);
	if (error && stamp != MAP_FAILED)
		munmap(stamp, HEAP__FRONT + copy.bytes);
	if (error)
		return errno = error, -1;
	heap_allocator = (struct heap_allocator *)copy.allocator;
	return 0;
}
#endif

#endif
