/* Threads that keep a small native heap nearly full, with blocks of changing sizes. No block may
 * overlap another, and afterwards the whole heap must be free.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <ebpf_opt/heap.h>

#define BYTES (1 << 20)
#define THREADS 4
#define HELD 256

HEAP(BYTES);

static long steps;

static void *work(void *number)
{
	struct { unsigned char *bytes; size_t size; } held[HELD] = { 0 };
	unsigned seed = (long)number;

	for (long step = 0; step < steps + HELD; step++) {
		int index = step < steps ? rand_r(&seed) % HELD : step - steps, mark = index * THREADS + (long)number;
		size_t size = rand_r(&seed) % (16 << step / 2000 % 13), old = held[index].size;
		unsigned char *bytes = held[index].bytes;

		if (old && (bytes[0] != mark % 256 || memcmp(bytes, bytes + 1, old - 1)))
			abort();
		if (step >= steps || rand_r(&seed) % 4) {
			heap_free(bytes);
			bytes = step < steps ? heap_malloc(size) : NULL;
		} else if (!(bytes = heap_realloc(bytes, size))) {
			continue;
		} else if (old && size && bytes[(old < size ? old : size) - 1] != mark % 256) {
			abort();
		}
		held[index].bytes = bytes ? memset(bytes, mark, size) : NULL;
		held[index].size = bytes ? size : 0;
	}
	return NULL;
}

int main(int count, char **arguments)
{
	pthread_t threads[THREADS];

	steps = atol(arguments[count - 1]);
	for (long i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, work, (void *)i);
	for (long i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	return !heap_malloc(BYTES - 8) || heap_malloc(1);
}
