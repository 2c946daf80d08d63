/* The side table of sampled blocks, and the choice of which blocks to sample. */
#include "sampler.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#include <unwind.h>

#define SLOT_BITS 16
#define SLOTS (1u << SLOT_BITS)
#define MAX_RANGES 8192
#define MAX_INTERVAL (1u << 30)
/* Unwinding is slow, so a site gets its native stack once, when it holds this much. */
#define UNWIND_AT_BYTES (512 * 1024)

__thread ThreadState this_thread;
bool armed;
uint32_t orphan;
uint64_t filter[(1 << FILTER_BITS) / 64];

static struct {
    Block slots[SLOTS];
    Block ranges[MAX_RANGES]; /* mappings, which can be released in part */
    uint16_t in_cell[1 << FILTER_BITS]; /* how many blocks each bit of the filter stands for */
} *table;
static uint32_t block_count, range_count, least_interval, generation, unwinding;
static Counters counters;
static double lease_end;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void table_lock(void) {
    this_thread.locked = true;
    pthread_mutex_lock(&mutex);
}

void table_unlock(void) {
    pthread_mutex_unlock(&mutex);
    this_thread.locked = false;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Uniform in (0, 1], from this thread's own generator. */
static double uniform(void) {
    uint64_t x = this_thread.random;
    if (!x) x = spread((uintptr_t)&this_thread ^ (uint64_t)(now() * 1e9)) | 1;
    x ^= x << 13;
    x ^= x >> 7;
    x ^= x << 17;
    this_thread.random = x;
    return (double)((spread(x) >> 11) + 1) / 9007199254740992.0;
}

static double weight_of(size_t size, uint32_t interval) {
    return -1 / expm1(-(double)size / interval);
}

static void book(const Block *block, int sign) {
    Site *site = site_at(block->site);
    site->samples += (uint32_t)sign;
    site->bytes = site->samples ? site->bytes + sign * block->weight * (double)block->size : 0;
}

static uint32_t home_of(uintptr_t address) {
    return (uint32_t)(spread(address) >> (64 - SLOT_BITS));
}

static uint32_t slot_of(uintptr_t address) {
    uint32_t slot = home_of(address);
    while (table->slots[slot].address && table->slots[slot].address != address)
        slot = (slot + 1) % SLOTS;
    return slot;
}

static void step_filter(uintptr_t address, int by) {
    size_t cell = filter_cell(address);
    uint64_t bit = 1ull << cell % 64, others = filter[cell / 64] & ~bit;
    table->in_cell[cell] = (uint16_t)(table->in_cell[cell] + by);
    STORE(filter[cell / 64], table->in_cell[cell] ? others | bit : others);
}

static void remove_slot(uint32_t hole) {
    Block *slots = table->slots;
    book(&slots[hole], -1);
    step_filter(slots[hole].address, -1);
    block_count--;
    for (uint32_t next = (hole + 1) % SLOTS; slots[next].address; next = (next + 1) % SLOTS) {
        if ((next - home_of(slots[next].address)) % SLOTS >= (next - hole) % SLOTS) {
            slots[hole] = slots[next];
            hole = next;
        }
    }
    slots[hole].address = 0;
}

/* Makes a sample look as if it had been taken at a longer interval. False if it would not be. */
static bool survives(Block *block, uint32_t interval) {
    if (site_at(block->site)->pool >= THREAD) return true;
    double weight = weight_of(block->size, interval);
    if (weight <= block->weight) return true;
    if (uniform() > block->weight / weight) return false;
    book(block, -1);
    block->weight = weight;
    book(block, +1);
    return true;
}

static void remove_range(uint32_t index) {
    book(&table->ranges[index], -1);
    table->ranges[index] = table->ranges[range_count - 1];
    STORE(range_count, range_count - 1);
}

static void thin(void) {
    if (counters.interval >= MAX_INTERVAL) return;
    STORE(counters.interval, counters.interval * 2);
    least_interval = counters.interval;
    counters.thinnings++;
    for (uint32_t slot = 0; slot < SLOTS; slot++)
        while (table->slots[slot].address && !survives(&table->slots[slot], counters.interval))
            remove_slot(slot);
    for (uint32_t index = range_count; index-- > 0;)
        if (!survives(&table->ranges[index], counters.interval)) remove_range(index);
}

static void insert(const Block *block) {
    Pool pool = site_at(block->site)->pool;
    bool is_range = pool == MAPPING || pool == SHARED;
    if (is_range ? range_count == MAX_RANGES : block_count == MAX_BLOCKS) {
        counters.dropped++;
        thin();
        return;
    }
    if (is_range) {
        table->ranges[range_count] = *block;
        STORE(range_count, range_count + 1);
    } else {
        uint32_t slot = slot_of(block->address);
        if (table->slots[slot].address) { /* released by a call that is not redirected */
            remove_slot(slot);
            slot = slot_of(block->address);
        }
        table->slots[slot] = *block;
        step_filter(block->address, +1);
        block_count++;
    }
    book(block, +1);
}

typedef struct {
    void *frames[NATIVE_DEPTH];
    int depth;
} Unwound;

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *context, void *argument) {
    Unwound *unwound = argument;
    void *address = (void *)_Unwind_GetIP(context);
    if (unwound->depth || address == unwound->frames[0]) /* skip our own frames */
        unwound->frames[unwound->depth++] = address;
    return unwound->depth < NATIVE_DEPTH ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* The unwinder may wait for the loader, whose holder may be waiting in a hook: no lock here. */
static void unwind_into(uint32_t site, uint32_t as_of, void *caller) {
    Unwound unwound = {.frames = {caller}};
    _Unwind_Backtrace(add_frame, &unwound);
    __atomic_sub_fetch(&unwinding, 1, __ATOMIC_RELEASE);
    table_lock();
    if (table && generation == as_of)
        memcpy(site_at(site)->native, unwound.frames, sizeof unwound.frames);
    table_unlock();
}

static void record(Block block, Pool pool, void *caller) {
    Stack stack;
    bool unwind = false;
    stack_capture(&stack);
    table_lock();
    uint32_t as_of = generation;
    if (table) {
        if (++counters.samples % 64 == 0 && now() > lease_end) STORE(armed, false);
        block.generation = generation;
        block.site = sites_find(&stack, pool, caller);
        if (block.site == NO_SITE) {
            counters.dropped++;
        } else {
            Site *site = site_at(block.site);
            insert(&block);
            if (!stack.depth && pool < THREAD) STORE(orphan, block.site + 1);
            unwind = !site->unwound && (site->bytes >= UNWIND_AT_BYTES || pool == THREAD);
            site->unwound |= unwind;
            if (unwind) __atomic_add_fetch(&unwinding, 1, __ATOMIC_RELAXED);
        }
    }
    table_unlock();
    if (unwind) unwind_into(block.site, as_of, caller);
}

static void record_quietly(Block block, Pool pool, void *caller) {
    if (this_thread.locked) return;
    int saved_errno = errno;
    this_thread.inside = true;
    record(block, pool, caller);
    this_thread.inside = false;
    errno = saved_errno;
}

void table_sample(uintptr_t address, size_t size, Pool pool, void *caller) {
    uint32_t drawn_at = this_thread.interval;
    this_thread.interval = LOAD(counters.interval);
    this_thread.until_sample = (int64_t)(-log(uniform()) * this_thread.interval);
    if (!drawn_at) { /* the thread's first allocation: no gap had been drawn yet */
        note_allocation((void *)address, size, pool, caller);
        return;
    }
    record_quietly((Block){address, size, weight_of(size, drawn_at), 0, 0}, pool, caller);
}

void table_count(uintptr_t key, Pool pool, void *caller) {
    record_quietly((Block){key, 1, 1, 0, 0}, pool, caller);
}

/* A pool's thread has no frames, but the first Python code to run after it is often the call
 * that was waiting for it. That call's stack is elected by majority. */
void table_adopt(void) {
    Stack stack;
    if (this_thread.locked) return;
    int saved_errno = errno;
    stack_capture(&stack);
    table_lock();
    uint32_t waiter = table && orphan ? sites_find(&stack, PYTHON, NULL) : NO_SITE;
    if (waiter != NO_SITE) {
        Site *site = site_at(orphan - 1);
        if (!site->votes) site->waiter = waiter;
        site->votes += site->waiter == waiter ? 1 : (uint32_t)-1;
    }
    STORE(orphan, 0);
    table_unlock();
    errno = saved_errno;
}

bool table_take(uintptr_t address, Block *taken) {
    if (!address || this_thread.locked) return false;
    table_lock();
    uint32_t slot = table ? slot_of(address) : 0;
    bool found = table && table->slots[slot].address;
    if (found) {
        if (taken) *taken = table->slots[slot];
        remove_slot(slot);
    }
    table_unlock();
    return found;
}

void table_put_back(const Block *block) {
    table_lock();
    if (table && block->generation == generation) insert(block);
    table_unlock();
}

void table_unmap(uintptr_t start, size_t size) {
    if (!LOAD(range_count) || this_thread.locked) return;
    uintptr_t page = (uintptr_t)getpagesize(), end = start + (size + page - 1) / page * page;
    table_lock();
    for (uint32_t index = range_count; index-- > 0;) {
        if (index >= range_count) continue; /* thinned by an insert below */
        Block head = table->ranges[index], tail = head;
        uintptr_t range_end = head.address + head.size;
        if (range_end <= start || head.address >= end) continue;
        remove_range(index);
        if (head.address < start) {
            head.size = start - head.address;
            insert(&head);
        }
        if (range_end > end) {
            tail.address = end;
            tail.size = range_end - end;
            insert(&tail);
        }
    }
    table_unlock();
}

static void release(void) {
    STORE(armed, false);
    if (!table) return;
    munmap(table, sizeof *table);
    table = NULL;
    sites_close();
    for (size_t word = 0; word < sizeof filter / sizeof *filter; word++) STORE(filter[word], 0);
    block_count = least_interval = 0;
    STORE(range_count, 0);
    STORE(orphan, 0);
    generation++;
}

bool table_open(void) {
    table_lock();
    release();
    counters.samples = counters.thinnings = counters.dropped = 0;
    void *memory =
        mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED) table = memory;
    if (table && !sites_open()) release();
    bool opened = table;
    table_unlock();
    return opened;
}

void table_close(void) {
    table_lock();
    release();
    table_unlock();
}

/* Sampling stops by itself when the lease ends, so an abandoned trace costs next to nothing. */
void table_renew(uint32_t interval, double lease_seconds) {
    table_lock();
    STORE(counters.interval, interval > least_interval ? interval : least_interval);
    lease_end = now() + lease_seconds;
    table_unlock();
}

Counters table_counters(void) {
    table_lock();
    Counters copy = counters;
    table_unlock();
    return copy;
}

size_t table_reserved_bytes(void) { return table ? sizeof *table + sites_reserved_bytes() : 0; }

size_t table_copy_blocks(Block *out, size_t most) {
    size_t count = 0;
    table_lock();
    for (uint32_t slot = 0; table && slot < SLOTS && count < most; slot++)
        if (table->slots[slot].address) out[count++] = table->slots[slot];
    for (uint32_t index = 0; index < range_count && count < most; index++)
        out[count++] = table->ranges[index];
    table_unlock();
    return count;
}

static void before_fork(void) {
    table_lock();
    /* A thread in the unwinder holds locks that the child could never release. */
    for (int waited = 0; waited < 1000 && LOAD(unwinding); waited++) usleep(100);
}

static void in_child(void) {
    release();
    unwinding = 0;
    this_thread.random = 0;
    table_unlock();
}

void table_init(void) { pthread_atfork(before_fork, table_unlock, in_child); }
