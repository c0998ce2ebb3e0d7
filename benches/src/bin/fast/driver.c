/* Runs tracers without attaching them, and finds kernel objects to give them. */
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct path { struct dentry *dentry; };
struct file { struct path f_path; void *private_data; };
struct fdtable { struct file **fd; };
struct files_struct { struct fdtable *fdt; };
struct task_struct { struct files_struct *files; };
struct socket { struct sock *sk; };
#pragma clang attribute pop

#define MAX_RUNS 32

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(max_entries, MAX_RUNS);
	__type(key, __u32);
	__type(value, __u32);
} tracers SEC(".maps");

/* These stand in for structures that lead to a task or a file, wherever they keep that pointer. */
void *tasks[16], *files[16];

/* The caller's task, a file, its dentry, a socket, its sock, and the two above. */
void *found[7];

static struct file *file_of(struct task_struct *task, __u64 descriptor)
{
	struct file *file;
	bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(task, files, fdt, fd) + descriptor);
	return file;
}

SEC("raw_tp") int find(__u64 *descriptors)
{
	struct task_struct *task = (void *)bpf_get_current_task();
	struct file *file = file_of(task, descriptors[0]), *other = file_of(task, descriptors[1]);
	struct socket *socket = BPF_CORE_READ(other, private_data);
	found[0] = task;
	found[1] = file;
	found[2] = BPF_CORE_READ(file, f_path.dentry);
	found[3] = socket;
	found[4] = BPF_CORE_READ(socket, sk);
	found[5] = tasks;
	found[6] = files;
	for (int i = 0; i < 16; i++) {
		tasks[i] = task;
		files[i] = file;
	}
	return 0;
}

/* A program that a function tail-calls returns to that function's caller. */
static __noinline int run(void *ctx, __u32 slot)
{
	int result = 0;
	bpf_tail_call(ctx, &tracers, slot);
	barrier_var(result);
	return result;
}

SEC("raw_tp") int drive(void *ctx)
{
	int results = 0;
	for (__u32 slot = 0; slot < MAX_RUNS; slot++)
		results |= run(ctx, slot);
	return results;
}

SEC("raw_tp") int empty(void *ctx) { return 0; }

char LICENSE[] SEC("license") = "GPL";
