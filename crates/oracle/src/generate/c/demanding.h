/* What a program adds to the prelude if it has a statement that is demanding for a verifier. */
u64 table[4096], total;
const volatile u32 level = 1;

/* Iterators need Linux 6.4. The compiler drops what a program does not use. */
struct bpf_iter_num { u64 opaque; } ALIGNED;
extern int bpf_iter_num_new(struct bpf_iter_num *, int, int) KERNEL;
extern int *bpf_iter_num_next(struct bpf_iter_num *) KERNEL;
extern void bpf_iter_num_destroy(struct bpf_iter_num *) KERNEL;

#define FOR_EACH(n, rounds) \
	for (struct bpf_iter_num it __attribute__((cleanup(bpf_iter_num_destroy))), \
	     *once = (bpf_iter_num_new(&it, 0, rounds), &it); once; once = 0) \
		for (int *n; (n = bpf_iter_num_next(&it));)

static NOINLINE u32 sum(u32 salt)
{
	u32 all = 0;

	FOR_EACH(n, 16) all += table[*n & 15] ^ salt;
	return all;
}

static NOINLINE void note(u32 amount) { results[31] += amount; }
static NOINLINE int judge(u32 at) { return data.words[at & 7] > 3; }
