/* An ordinary libbpf loader. Nothing in it knows that the object was optimized. */
#include <stdio.h>

#include "packed.skel.h"

int main(void)
{
	struct packed *skeleton = packed__open_and_load();

	if (!skeleton)
		return 1;
	printf("reflect loaded as %zu slots\n", bpf_program__insn_cnt(skeleton->progs.reflect));
	packed__destroy(skeleton);
	return 0;
}
