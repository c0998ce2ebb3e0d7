/* A C program in user space that shares a loaded object's heap.
 *
 * Standard input is the control map and standard error the heap's. The argument is
 * the address of a lock, after which it leaves a pointer to a block of its own.
 */
#include <stdlib.h>
#include <string.h>

#include <ebpf_opt/heap.h>

struct heap_allocator *heap_allocator;

int main(int count, char **arguments)
{
	struct {
		heap_lock_t lock;
		char *text;
	} *shared = (void *)strtoul(arguments[count - 1], NULL, 10);

	if (heap_attach(2, 0) != -1 || heap_attach(0, 2))
		return 1;
	heap_lock(&shared->lock);
	heap_free(shared->text);
	shared->text = strcpy(heap_malloc(100), "from C");
	heap_unlock(&shared->lock);
	return 0;
}
