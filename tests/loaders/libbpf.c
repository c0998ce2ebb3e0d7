/*
 * Loads an object through its generated skeleton, and runs a program on packets. See README.md.
 * Built anew for each object, with -DVARIABLE=name if it has a read-only variable to set.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <bpf/bpf.h>

#include "subject.skel.h"

enum { LONGEST_PACKET = 512 };

static int run(int program, const char *hex)
{
	unsigned char in[LONGEST_PACKET], out[LONGEST_PACKET];
	LIBBPF_OPTS(bpf_test_run_opts, test, .data_in = in, .data_out = out, .data_size_out = sizeof(out));

	while (sscanf(hex + 2 * test.data_size_in, "%2hhx", &in[test.data_size_in]) == 1)
		test.data_size_in++;
	if (bpf_prog_test_run_opts(program, &test)) {
		perror("running the program");
		return 1;
	}
	printf("%u ", test.retval);
	for (unsigned i = 0; i < test.data_size_out; i++)
		printf("%02x", out[i]);
	printf("\n");
	return 0;
}

int main(int argc, char **argv)
{
	struct subject *subject = subject__open();
	char line[2 * LONGEST_PACKET];

	if (argc < 3 || !subject)
		return 1;
#ifdef VARIABLE
	subject->rodata->VARIABLE = atoi(argv[4]);
#endif
	if (subject__load(subject))
		return 1;
	struct bpf_program *program = bpf_object__find_program_by_name(subject->obj, argv[2]);

	while (fgets(line, sizeof(line), stdin))
		if (!program || run(bpf_program__fd(program), line))
			return 1;
	subject__destroy(subject);
	return 0;
}
