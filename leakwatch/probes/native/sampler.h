/* What the sampler's files share. A hook's caller may hold any lock and have a small stack. So nothing
 * reached from a hook may wait for another thread, take the GIL, allocate a Python object, drop a
 * reference, call malloc, or keep a large array on the stack. */
#ifndef LEAKWATCH_SAMPLER_H
#define LEAKWATCH_SAMPLER_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1
#endif
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define UNLIKELY(x) __builtin_expect(!!(x), 0)
#define NOINLINE __attribute__((noinline)) /* keeps a rare path's set-up out of a common one */
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_RELAXED)
#define STORE(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELAXED)
/* These also order the reads and writes around them. */
#define LOAD_IN_ORDER(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE_IN_ORDER(x, value) __atomic_store_n(&(x), (value), __ATOMIC_SEQ_CST)
#define FETCH_ADD(x, amount) __atomic_fetch_add(&(x), (amount), __ATOMIC_SEQ_CST)
#define EXCHANGE(x, value) __atomic_exchange_n(&(x), (value), __ATOMIC_SEQ_CST)
#define REPLACE(x, expected, value) \
    __atomic_compare_exchange_n(&(x), &(expected), (value), false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
/* Marks the data that every malloc or free reads, so that it all shares one page. */
#define HOT __attribute__((section("hot_data")))
/* The same for the code that runs at nearly every allocation, on the host or a device. */
#define HOT_CODE __attribute__((hot))

/* Where a block came from. The order is that of `Pool` in readings.py. */
typedef enum { PYTHON, MALLOC, MAPPING, SHARED, THREAD, DESCRIPTOR, DEVICE, PROCESS, FOLLOWED } Pool;

typedef struct {
    int64_t until_sample; /* bytes that this thread allocates before its next sample */
    size_t until_record;  /* the same, for the coarse table */
    uint64_t random;
    uint32_t interval; /* the mean of the last gap drawn; 0 before the first */
    bool has_drawn;    /* whether a gap for the coarse table has been drawn */
    bool skips_sampling;       /* inside an allocator that is already counted, or on one of our threads */
    bool is_ours;      /* one of leakwatch's own threads */
    bool is_stepped;   /* the main thread, once stepping.c has run on it */
    int started_pid;   /* left here by a child of `vfork`, which shares this thread's memory */
} ThreadState;

/* initial-exec: the default model calls into the loader, which may call malloc. */
extern __thread ThreadState this_thread __attribute__((tls_model("initial-exec")));

/* table.c: the sampled blocks, in three tables. `trace` samples finely, and is armed now and then to find a leak.
 * `coarse_table` is the flight recorder's, and is on for as long as the watch runs. So is `device_table`, which has
 * every GPU block until it is full. A full table is "thinned": its interval doubles, and samples are dropped to
 * match. */

#define MAX_BLOCKS (1 << 15)
/* The coarse table has one sample per this many bytes, and every block of this size or more. */
#define COARSE_INTERVAL (512 * 1024)
#define COARSE_SLOT_BITS 13
#define COARSE_RANGES 2048

typedef struct {
    uintptr_t address;
    size_t size;
    float weight; /* how many blocks of this size the sample represents */
    uint32_t site;
    uint16_t generation; /* the lowest bits of that of the site store which `site` indexes */
    uint16_t shape;      /* on a device */
    uint32_t tag;        /* a device's iteration; in the trace, a native stack and above it a `NewBlock`'s serial */
} Block;

typedef struct {
    uint64_t samples, thinnings, dropped;
    uint32_t interval;
} Counters;

typedef struct Sites Sites;

typedef struct {
    const uint32_t first_slot_bits, most_slot_bits, most_ranges, most_sites;
    uint32_t slot_bits; /* grows as it fills, so that a busy table stays in the cache */
    Block *slots;      /* NULL while it is closed */
    Block *ranges;     /* mappings, which can be released in part */
    Sites *sites;
    Sites *retired; /* the previous site store, while a hook may still be using it */
    uint32_t block_count, range_count, least_interval, generation;
    double bytes; /* the total that its samples represent */
    Counters counters;
} Table;

/* A removed block as each table had it. The address is 0 for a table that did not have it. */
typedef struct {
    Block traced, recorded;
} Removed;

extern Table trace, coarse_table, device_table;

static inline uint64_t spread(uint64_t value) { return value * 0x9E3779B97F4A7C15ull; }

bool table_open(Table *table);
void table_close(Table *table);
size_t table_mapped_bytes(const Table *table);
void table_free_retired_sites(Table *table);
size_t table_copy_blocks(const Table *table, Block *out, size_t most);
void tables_forget_in_child(void);
/* Call these with the tables locked. */
void table_prefetch(const Table *table, uintptr_t address);
Block *table_find(Table *table, uintptr_t address);
Block table_remove(Table *table, uintptr_t address);
void table_remove_if(Table *table, bool (*is_gone)(uintptr_t address));
void table_unmap(Table *table, uintptr_t start, uintptr_t end);
void table_insert(Table *table, Block block);
bool table_update_site(Table *table, Block *block);
void table_retire_unused_sites(Table *table, uint32_t *also_used);
double seconds_on(int clock);
double uniform(void);
double weight_of(size_t size, uint32_t interval);

/* filter.c: which addresses the trace or the coarse table may have. Change it with the tables locked. */

#define FILTER_CELLS (1 << 17)
/* One filter of each size, with a bit set where a sampled address may be. The N-bit filter starts at bit N. */
extern uint64_t filters[2 * FILTER_CELLS / 64];
extern size_t filter_size; /* the smallest that is sparse enough */

/* Not hashed, so that neighbouring blocks share a cache line. */
static inline size_t filter_cell(uintptr_t address, size_t size) { return address >> 4 & (size - 1); }
static inline bool filter_has(size_t bit) { return LOAD(filters[bit / 64]) >> bit % 64 & 1; }
void filter_add(uintptr_t address);
void filter_remove(uintptr_t address);
void filter_clear(void);

/* changes.c: how hooks change the tables without ever waiting for their lock */

typedef struct Change {
    void (*apply)(const struct Change *); /* called with the tables locked */
    Block block;
    size_t allocated, reserved; /* this line and the next two are for a device's blocks */
    int8_t device;
    bool runs_model;
    bool adds_block; /* so `free` and `munmap` must notice it while it is queued */
    uint32_t ticks;  /* when a device's block came or went, or 0 if the clock was not read */
} Change;

#define PENDING_CELLS 4096
/* Counts of the queued blocks, which are not in the filter yet: in total, and by address. */
extern uint32_t pending_count;
extern uint16_t pending_in_cell[PENDING_CELLS];

static inline bool may_be_sampled(uintptr_t address) {
    /* Check in this order, since a block enters the filter before it stops being counted as pending. */
    if (UNLIKELY(LOAD_IN_ORDER(pending_count)) && LOAD_IN_ORDER(pending_in_cell[filter_cell(address, PENDING_CELLS)])) return true;
    size_t size = LOAD(filter_size);
    return UNLIKELY(filter_has(size + filter_cell(address, size))) && filter_has(FILTER_CELLS + filter_cell(address, FILTER_CELLS));
}

void changes_init(void);
void table_lock(void); /* waits, so never from a hook */
bool table_try_lock(void);
void table_unlock(void);
bool change_now_or_later(const Change *change); /* true if it was made now */
void release_now_or_later(const Change *change);
/* These wait in the queue until it holds a batch, or the tables are next locked. */
bool change_in_batch(const Change *change); /* false if it was dropped */
void release_in_batch(const Change *change);
bool note_freed(uintptr_t address, Removed *removed);
void note_freed_unseen(uintptr_t address);
void note_unmapped(uintptr_t start, size_t size);
void put_back(const Removed *removed);
/* Between these two calls, a table's memory stays mapped. If the table is closed, `begin_access` returns NULL and
 * `end_access` must not be called. */
Sites *begin_access(const Table *table);
void end_access(void);
bool wait_for_accesses(void);
bool wait_until_zero(const uint32_t *count); /* false if that takes a second */

/* trace.c: which blocks the trace samples */

extern bool armed;
extern uint32_t frameless_site; /* 1 + a site with no frames that was sampled just now, or 0 */
void trace_renew(uint32_t interval, double lease_seconds);
void trace_sample(uintptr_t address, size_t size, Pool pool, void *caller);
void trace_count(uintptr_t key, Pool pool, void *caller);
void trace_vote_for_waiting_call(void);

/* sites.c: the stacks that blocks came from. Call after `begin_access`, or with the tables locked. */

#define TRACE_SITES (1 << 16)
#define COARSE_SITES (1 << 15) /* also for the device table */
#define SITES_PER_FRAME 2
#define MAX_DEPTH 256
#define NATIVE_DEPTH 48
#define NATIVE_STACK_BITS 11
#define MAX_NATIVE_STACKS ((1 << NATIVE_STACK_BITS) - 1)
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
    double bytes, sampled_at; /* `sampled_at` is a time or, on a device, its first iteration + 1 */
    uint32_t samples, frames_at;
    uint32_t waiter, votes; /* for a site with no frames: the site where Python most often ran next */
    float unwound_at_bytes;
    uint16_t depth;
    uint8_t pool, rises, unwinds_left;
    void *caller;
} Site;

typedef struct {
    uint64_t key;
    void *addresses[NATIVE_DEPTH]; /* innermost first, and then nulls */
} NativeStack;

typedef struct {
    void *innermost; /* the calling thread's innermost frame */
    int depth;
    uint64_t key;
    uintptr_t marked_self; /* the first argument of the innermost call of `marked_code`; never read */
    const Site *outer;     /* a site whose frames go outside these, or NULL */
} Stack;

Sites *sites_open(const Table *table, uint32_t generation);
void sites_close(Sites *store);
size_t sites_mapped_bytes(const Sites *store);
uint32_t sites_generation(const Sites *store);
double sites_share_used(const Sites *store);
uint32_t sites_find(Sites *store, const Stack *stack, Pool pool, void *caller);
uint32_t sites_find_current(Sites *store, Pool pool, void *caller); /* for the calling thread's stack */
uint32_t sites_copy(Sites *store, const Sites *from, uint32_t index);
uint32_t sites_count(const Sites *store);
uint32_t frames_count(const Sites *store);
Site *site_at(const Sites *store, uint32_t index);
const uint16_t *site_frames(const Sites *store, const Site *site);
const Frame *frame_at(const Sites *store, uint32_t index);
/* Native stacks are numbered from 1. Returns 0 if there is no room. */
uint32_t native_stack_find(Sites *store, NativeStack *stack);
const NativeStack *native_stack_at(const Sites *store, uint32_t number);

/* unwind.c: native stacks */

extern bool is_unwinding_refused; /* by the kernel */
bool is_worth_unwinding(Site *site, double bytes);
uint32_t unwind_from(Sites *store, void *caller);
uint32_t commonest_native_stack(uint32_t site);

/* stepping.c: what the main thread does between two calls */

void stepping_note_allocation(void *block, size_t size, bool may_be_object, void *caller);
void stepping_end(void);

/* coarse_table.c: what the flight recorder knows of allocations */

typedef struct {
    size_t size; /* 0 if there has been none */
    double time;
    uint32_t site;
} Refusal;

extern Refusal refusal; /* the last allocation that failed */
void coarse_table_sample(void *address, size_t size, Pool pool, void *caller);

/* frames.c: the interpreter's frames. Safe without the GIL, for the calling thread. */

extern void *marked_code;
bool is_finalizing(void);
void stack_capture(Stack *stack);
uint64_t stack_fingerprint(void);
uint64_t quick_fingerprint(void);
uint64_t innermost_frame_key(void);
bool is_entering_function(void);
void *next_frame(void **rest); /* returns the first complete frame from `*rest` outwards, and advances `*rest` */
uint64_t frame_key(void *frame);
void frame_describe(void *frame, Frame *description);
void stop_reading_frames(void);

/* hooks.c and patch.c: the redirected calls */

typedef struct {
    const char *name;
    void *hook;
    void **real;
} Redirect;

#define MOST_REDIRECTS 64 /* each has a bit in a word */
extern const Redirect redirects[];
extern const size_t redirect_count, coarse_redirect_count; /* the coarse table needs only the first few */

/* A redirect for one library's import only. The list ends with an empty entry. */
typedef struct {
    const char *library;
    Redirect to;
    bool is_in;
} LibraryRedirect;
extern LibraryRedirect device_redirects[];

void hooks_claim_process(void);
void note_shared_file(int descriptor);
void patch_init(void);
void patch_for(const Table *table, bool is_wanted);
void patch_undo_in_child(void);
void patch_new_libraries(bool may_allocate);
bool patch_has_unsearched_libraries(void);
bool patch_serves_coarse_table(void);
bool patch_serves_devices(void);

/* malloc_arena.c: where our own threads allocate */

void malloc_arena_find(void);
void malloc_arena_share(void);

/* reserve.c: room for our own threads once the program has used up its address space */

void reserve_take_if_limited(void);
bool reserve_makes_room_for(size_t size);
void reserve_give_up(void);
size_t reserve_bytes(void);

/* pymem.c: Python's own allocators. Call with the GIL. */

void pymem_init(void);
bool pymem_is_wrapped(void);
void pymem_wrap(void);
void pymem_unwrap(void);
void pymem_set_working(bool is_working);
void pymem_see_every_block(bool is_wanted);

/* collector.c and invitation.c: other work that is done from within Python's allocator */

void collector_postpone(void);
void collector_resume(void);
extern bool is_listening;
void invitation_init(void);
void invitation_check(void);

/* The fast paths, inlined into every hook. */

static inline void note_allocation(void *address, size_t size, Pool pool, void *caller) {
    if (UNLIKELY((this_thread.until_sample -= (int64_t)size) < 0))
        trace_sample((uintptr_t)address, size, pool, caller);
}

/* Nearly every call to malloc returns true here, and goes straight on to the real function. */
static inline bool skips_coarse_table(size_t size) {
    if (UNLIKELY(size >= this_thread.until_record || size >= COARSE_INTERVAL)) return false;
    this_thread.until_record -= size;
    return true;
}

static inline bool note_release(void *address, Removed *removed) {
    return UNLIKELY(may_be_sampled((uintptr_t)address)) && note_freed((uintptr_t)address, removed);
}

static inline bool counting(void) { return LOAD(armed) && !this_thread.skips_sampling; }

#pragma GCC visibility pop
#endif
