/* What the sampler's files share. Nothing reached from a hook may take the GIL,
 * allocate a Python object, drop a reference or call malloc. */
#ifndef LEAKWATCH_SAMPLER_H
#define LEAKWATCH_SAMPLER_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1
#endif
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define UNLIKELY(x) __builtin_expect(!!(x), 0)
#define NOINLINE __attribute__((noinline)) /* keeps a rare path's set-up out of a common one */
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_RELAXED)
#define STORE(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELAXED)

/* Where a block came from. The order is that of `Pool` in readings.py. */
typedef enum { PYTHON, MALLOC, MAPPING, SHARED, THREAD, DESCRIPTOR } Pool;

typedef struct {
    int64_t until_sample; /* bytes that this thread allocates before its next sample */
    uint64_t random;
    uint32_t interval; /* the mean of the gap last drawn; 0 before the first */
    bool inside;       /* in an allocator that is counted already, or in our own thread */
    bool is_ours;      /* one of leakwatch's own threads */
    bool locked;       /* holds the table's lock: a signal handler must not wait for it */
} ThreadState;

/* initial-exec: the default model calls into the loader, which may call malloc. */
extern __thread ThreadState this_thread __attribute__((tls_model("initial-exec")));

/* table.c: the sampled blocks */

#define FILTER_BITS 17
#define MAX_BLOCKS (1 << 15)

typedef struct {
    uintptr_t address;
    size_t size;
    double weight; /* how many blocks of this size the sample stands for */
    uint32_t site;
    uint32_t generation; /* of the trace that `site` belongs to */
} Block;

typedef struct {
    uint64_t samples, thinnings, dropped;
    uint32_t interval;
} Counters;

extern bool armed;
extern uint32_t orphan; /* 1 + a site with no frames that was sampled just now, or 0 */
/* A bit is set where a sampled address may be. At 16 KiB it stays in the nearest cache. */
extern uint64_t filter[(1 << FILTER_BITS) / 64];

static inline uint64_t spread(uint64_t value) { return value * 0x9E3779B97F4A7C15ull; }
/* Not hashed, so that neighbouring blocks share a cache line of the filter. */
static inline size_t filter_cell(uintptr_t address) { return (address >> 4) % (1 << FILTER_BITS); }
static inline bool may_be_sampled(uintptr_t address) {
    size_t cell = filter_cell(address);
    return LOAD(filter[cell / 64]) >> cell % 64 & 1;
}

void table_init(void);
void table_lock(void);
void table_unlock(void);
bool table_open(void);
void table_close(void);
void table_renew(uint32_t interval, double lease_seconds);
void table_sample(uintptr_t address, size_t size, Pool pool, void *caller);
void table_count(uintptr_t key, Pool pool, void *caller);
void table_adopt(void);
bool table_take(uintptr_t address, Block *taken);
void table_put_back(const Block *block);
void table_unmap(uintptr_t start, size_t size);
Counters table_counters(void);
size_t table_reserved_bytes(void);
size_t table_copy_blocks(Block *out, size_t most);

/* sites.c: the stacks that blocks came from. Call with the table locked. */

#define MAX_SITES (1 << 16)
#define MAX_DEPTH 256
#define NATIVE_DEPTH 12
#define NO_SITE UINT32_MAX

typedef struct {
    const void *data;
    int32_t length, kind;
} Text;

typedef struct {
    uint64_t key;
    Text file, function;
    int line;
} Frame;

typedef struct {
    uint64_t key;
    double bytes;
    uint32_t samples, first_frame;
    uint32_t waiter, votes; /* with no frames of its own: where Python mostly went on from */
    uint16_t depth;
    uint8_t pool;
    bool unwound;
    void *native[NATIVE_DEPTH];
} Site;

typedef struct {
    int depth;
    uint64_t key;
    struct {
        void *code;
        int offset;
    } frames[MAX_DEPTH];
} Stack;

bool sites_open(void);
void sites_close(void);
size_t sites_reserved_bytes(void);
uint32_t sites_find(const Stack *stack, Pool pool, void *caller);
uint32_t sites_count(void);
uint32_t frames_count(void);
Site *site_at(uint32_t index);
const uint32_t *site_frames(const Site *site);
const Frame *frame_at(uint32_t index);

/* frames.c: the interpreter's frames. Safe without the GIL, for the calling thread. */

bool is_finalizing(void);
void stack_capture(Stack *stack);
uint64_t stack_frame_key(const Stack *stack, int index);
void stack_describe(const Stack *stack, int index, Frame *frame);

/* hooks.c and patch.c: the redirected calls */

typedef struct {
    const char *name;
    void *hook;
    void **real;
} Redirect;

#define MOST_REDIRECTS 64
extern const Redirect redirects[];
extern const size_t redirect_count;

void hooks_claim_process(void);
void patch_init(void);
void patch_libraries(bool install);
bool patch_is_stale(void);

/* pymem.c: Python's own allocators. Call with the GIL. */

void pymem_init(void);
bool pymem_is_wrapped(void);
void pymem_wrap(void);
void pymem_unwrap(void);
void pymem_set_working(bool is_working);
bool pymem_print_stats(char *text, size_t size);

/* collector.c and doorbell.c: what else is done from within Python's allocator */

void collector_postpone(void);
void collector_resume(void);
extern bool is_listening;
void doorbell_init(void);
void doorbell_look(void);

/* The fast paths, inlined into every hook. */

static inline void note_allocation(void *address, size_t size, Pool pool, void *caller) {
    if (UNLIKELY((this_thread.until_sample -= (int64_t)size) < 0))
        table_sample((uintptr_t)address, size, pool, caller);
}

static inline bool note_release(void *address, Block *taken) {
    return UNLIKELY(may_be_sampled((uintptr_t)address)) &&
           table_take((uintptr_t)address, taken);
}

static inline bool counting(void) { return LOAD(armed) && !this_thread.inside; }

#pragma GCC visibility pop
#endif
