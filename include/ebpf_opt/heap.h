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

/* Zero is unlocked. A lock may be a global variable or lie in the heap. */
typedef struct heap_lock {
	heap__word held;
} heap_lock_t;

/* Returns 1 if it took the lock, and 0 if another holds it. */
HEAP__INLINE int heap_trylock(heap_lock_t *lock)
{
	return !HEAP__READ(lock->held) && !__sync_val_compare_and_swap(&lock->held, 0, 1);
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
 * A block is one word and then the caller's bytes, in units of 16 bytes. The word
 * is HEAP__IN_USE plus the size class, or the position of the next free block.
 * Positions count bytes from the allocator, and zero ends a list.
 */
#define HEAP__CLASSES 96
#define HEAP__IN_USE 0x7573656400000000ULL
#define HEAP__POSITION 0xffffffffULL
#define HEAP__LARGEST (256UL << 20)

struct heap_allocator {
	/* A position, under a count of changes that tells a reused block from its old self. */
	heap__word free[HEAP__CLASSES];
	/* The positions between which nothing has been handed out yet. */
	heap__word next, end;
};

#ifdef __bpf__
extern struct heap_allocator heap_allocator;

/* Declares the object's heap. The size is rounded up to a power of two. */
#define HEAP(bytes)                                                                \
	_Static_assert((bytes) > 0 && (bytes) <= HEAP__LARGEST,                    \
		       "a heap holds up to 256 MiB");                              \
	const heap__word heap_declaration[2]                                       \
		__attribute__((section(".heap"), used)) = { HEAP_LAYOUT_VERSION,   \
							    (bytes) };             \
	struct heap_allocator heap_allocator
#define HEAP__ALLOCATOR (&heap_allocator)
#else
extern struct heap_allocator *heap_allocator;

#define HEAP(bytes)                                                                \
	static struct {                                                            \
		struct heap_allocator allocator;                                   \
		char blocks[bytes];                                                \
	} __attribute__((aligned(64))) heap__memory;                               \
	__attribute__((constructor)) static void heap__start(void)                 \
	{                                                                          \
		heap_allocator = &heap__memory.allocator;                          \
		heap_allocator->next = sizeof(*heap_allocator) + 8;                \
		heap_allocator->end = sizeof(*heap_allocator) + (bytes);           \
	}                                                                          \
	struct heap_allocator *heap_allocator
#define HEAP__ALLOCATOR heap_allocator
#endif

HEAP__INLINE heap__word *heap__block(heap__word position)
{
	return (heap__word *)((unsigned long)HEAP__ALLOCATOR + position);
}

/* One class for each of the first eight sizes, then four for each doubling. */
HEAP__INLINE heap__word heap__class_of(heap__word size)
{
	heap__word units = (size + 7) / 16, doublings = 0;

	for (; units >= 8; units /= 2)
		doublings++;
	return doublings * 4 + units;
}

HEAP__INLINE heap__word heap__bytes_of(heap__word size_class)
{
	if (size_class < 8)
		return (size_class + 1) * 16;
	return (size_class % 4 + 5) * 16 << (size_class / 4 - 1);
}

HEAP__INLINE int heap__replace_first(heap__word *list, heap__word seen, heap__word position)
{
	heap__word first = (seen | HEAP__POSITION) + 1 + (position & HEAP__POSITION);

	return __sync_val_compare_and_swap(list, seen, first) == seen;
}

HEAP__INLINE heap__word heap__reuse(heap__word size_class)
{
	heap__word *list = &HEAP__ALLOCATOR->free[size_class & 127];
	heap__word seen, position;

	do {
		seen = HEAP__READ(*list);
		position = seen & HEAP__POSITION;
	} while (position && !heap__replace_first(list, seen, HEAP__READ(*heap__block(position))));
	return position;
}

HEAP__INLINE heap__word heap__carve(heap__word bytes)
{
	struct heap_allocator *allocator = HEAP__ALLOCATOR;
	heap__word position;

	do {
		position = HEAP__READ(allocator->next);
		if (position + bytes > allocator->end)
			return 0;
	} while (__sync_val_compare_and_swap(&allocator->next, position, position + bytes) != position);
	return position;
}

HEAP__CALLED void *heap__allocate(heap__word size_class)
{
	heap__word position, bytes = heap__bytes_of(size_class);

	/* A free block of this class, then fresh memory, then a free block of a larger one. */
	while (!(position = heap__reuse(size_class)) && !(bytes && (position = heap__carve(bytes)))) {
		if (++size_class >= HEAP__CLASSES)
			return 0;
		bytes = 0;
	}
	*heap__block(position) = HEAP__IN_USE + size_class;
	return heap__block(position) + 1;
}

/* Returns `size` bytes, aligned to 16, or null if the heap is full. */
HEAP__INLINE void *heap_malloc(unsigned long size)
{
	return size < HEAP__LARGEST ? heap__allocate(heap__class_of(size)) : 0;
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
HEAP__CALLED void heap_free(void *memory)
{
	heap__word *block, *list, size_class, seen;

	if (!memory)
		return;
	block = (heap__word *)memory - 1;
	size_class = *block - HEAP__IN_USE;
	if (size_class >= HEAP__CLASSES)
		return;
	list = &HEAP__ALLOCATOR->free[size_class];
	do {
		seen = HEAP__READ(*list);
		HEAP__READ(*block) = seen & HEAP__POSITION;
	} while (!heap__replace_first(list, seen, (unsigned long)block - (unsigned long)HEAP__ALLOCATOR));
}

/* As realloc(): moves the bytes to a block of `size`. If that fails, the old block stays as it is. */
HEAP__INLINE void *heap_realloc(void *memory, unsigned long size)
{
	volatile heap__word *from = (heap__word *)memory, *to;
	heap__word size_class, units;
	void *moved;

	if (!memory)
		return heap_malloc(size);
	size_class = from[-1] - HEAP__IN_USE;
	if (size_class >= HEAP__CLASSES)
		return 0;
	units = heap__bytes_of(size_class) / 16 - 1;
	if (size <= units * 16 + 8)
		return memory;
	if (!(moved = heap_malloc(size)))
		return 0;
	__asm__ volatile("" ::: "memory");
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
