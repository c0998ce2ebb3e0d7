/* What every generated C program starts with. It needs no header. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;

#define SEC(name) __attribute__((section(name), used))
#define NOINLINE __attribute__((noinline))
#define ALIGNED __attribute__((aligned(8)))
#define KERNEL __attribute__((section(".ksyms")))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")
#define ONCE(place) (*(volatile typeof(place) *)&(place))
#define BARRIER() asm volatile("" ::: "memory")
#define HIDE(value) asm volatile("" : "+r"(value))
#define EXISTS(field) __builtin_preserve_field_info(field, 2)
#define SIZE(field) __builtin_preserve_field_info(field, 1)
#define OFFSET(field) __builtin_preserve_field_info(field, 0)

static void *(*const lookup)(void *map, const void *key) = (void *)1;
static long (*const update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const delete)(void *map, const void *key) = (void *)3;
static long (*const read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const read_string)(void *to, u32 size, const void *from) = (void *)115;
static long (*const output)(void *ring, const void *record, u64 size, u64 flags) = (void *)130;
static void *(*const reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const submit)(void *record, u64 flags) = (void *)132;
static long (*const loop)(u32 rounds, void *callback, void *state, u64 flags) = (void *)181;
static long (*const load_bytes)(void *ctx, u32 offset, void *to, u32 size) = (void *)189;

struct xdp_md {
	u32 data, data_end;
};

#define FIELDS u8 a; u16 b; u32 c; u64 d; s16 e; u8 bytes[8]; s32 f; u32 low : 5, high : 11;
struct __attribute__((packed)) tight { FIELDS };
struct plain { FIELDS };

/* Kernels differ in this structure. */
struct __attribute__((preserve_access_index)) task {
	u32 id;
	u16 state;
	u64 start;
	struct { u32 user, group; } owner;
	u32 optional;
};

#define MAP(name, kind, key_type, value_type, entries) \
	struct { \
		int (*type)[kind]; \
		int (*max_entries)[entries]; \
		key_type *key; \
		value_type *value; \
	} name SEC(".maps")

MAP(array, 2, u32, struct tight, 4);
MAP(hash, 1, u32, struct plain, 64);
struct pair { u64 halves[2]; };
MAP(pairs, 1, struct pair, struct pair, 64);
struct {
	int (*type)[27];
	int (*max_entries)[65536];
} ring SEC(".maps");

struct {
	u64 words[8];
	struct tight record;
	u64 task[16];
} data = { { 1 } };
u64 results[32];

/* Each field is aligned, and not every two neighbours are. */
struct published {
	u32 id, sent, lost;
	u16 port, kind;
	u8 open, full;
	u16 queue;
	u32 spare;
	u64 slot, body[2];
} published;

char LICENSE[] SEC("license") = "GPL";
