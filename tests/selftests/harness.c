#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "harness.h"

/* Generous, since the guest's clock runs on while a busy host keeps the emulator waiting. */
#define SECONDS_PER_TEST 180

struct btf;
struct btf *__real_btf__load_vmlinux_btf(void);
void __real_btf__free(struct btf *btf);

/* Parsing it for each object would take most of the run. */
static struct btf *kernel_btf;

struct btf *__wrap_btf__load_vmlinux_btf(void)
{
	if (!kernel_btf)
		kernel_btf = __real_btf__load_vmlinux_btf();
	return kernel_btf;
}

void __wrap_btf__free(struct btf *btf)
{
	if (btf != kernel_btf)
		__real_btf__free(btf);
}

const void *read_object(const char *path, size_t *size)
{
	int file = open(path, O_RDONLY);
	struct stat status;
	void *bytes;

	if (file < 0 || fstat(file, &status))
		err(1, "%s", path);
	*size = status.st_size;
	bytes = mmap(NULL, *size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
	if (bytes == MAP_FAILED)
		err(1, "%s", path);
	close(file);
	return bytes;
}

int fork_for_test(const char *name)
{
	struct pollfd ended = { .events = POLLIN };
	struct timespec now;
	pid_t child;
	int status;

	__wrap_btf__load_vmlinux_btf();
	clock_gettime(CLOCK_MONOTONIC, &now);
	printf("#start %s at %ld s\n", name, (long)now.tv_sec);
	fflush(NULL);
	child = fork();
	if (child < 0)
		err(1, "fork");
	if (child == 0) {
		setpgid(0, 0);
		return 1;
	}
	ended.fd = syscall(SYS_pidfd_open, child, 0);
	poll(&ended, 1, SECONDS_PER_TEST * 1000);
	close(ended.fd);
	/* This also ends whatever the test has left running. */
	kill(-child, SIGKILL);
	waitpid(child, &status, 0);
	if (status)
		printf("\nthe test ended with status %#x\n#0 %s:FAIL\n", status, name);
	return 0;
}
