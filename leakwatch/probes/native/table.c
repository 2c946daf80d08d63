/* The side tables of sampled blocks, and the trace's choice of which blocks to sample. */
#include "sampler.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

#define SLOTS(table) (1u << (table)->slot_bits)
#define MAX_INTERVAL (1u << 30)

__thread ThreadState this_thread;
bool armed;
uint32_t orphan;
uint64_t filter[(1 << FILTER_BITS) / 64];

Table trace = {.first_slot_bits = 16, .most_slot_bits = 16, .most_ranges = 8192};
Table ledger = {.first_slot_bits = 13, .most_slot_bits = 13, .most_ranges = 2048};
Table device_ledger = {.first_slot_bits = 10, .most_slot_bits = 16};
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

double seconds_on(int clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double now(void) { return seconds_on(CLOCK_MONOTONIC); }

/* Uniform in (0, 1], from this thread's own generator. */
double uniform(void) {
    uint64_t x = this_thread.random;
    if (!x) x = spread((uintptr_t)&this_thread ^ (uint64_t)(now() * 1e9)) | 1;
    x ^= x << 13;
    x ^= x >> 7;
    x ^= x << 17;
    this_thread.random = x;
    return (double)((spread(x) >> 11) + 1) / 9007199254740992.0;
}

double weight_of(size_t size, uint32_t interval) {
    return -1 / expm1(-(double)size / interval);
}

static void book(Table *table, const Block *block, int sign) {
    if (table == &device_ledger) return; /* its sites' totals are added up only when they are read */
    Site *site = site_at(table->sites, block->site);
    double bytes = sign * (double)block->size * block->weight;
    site->samples += (uint32_t)sign;
    site->bytes = site->samples ? site->bytes + bytes : 0;
    table->bytes += bytes;
}

static uint32_t home_of(const Table *table, uintptr_t address) {
    return (uint32_t)(spread(address) >> (64 - table->slot_bits));
}

static uint32_t slot_of(const Table *table, uintptr_t address) {
    uint32_t slot = home_of(table, address);
    while (table->slots[slot].address && table->slots[slot].address != address)
        slot = (slot + 1) & (SLOTS(table) - 1);
    return slot;
}

static void step_filter(Table *table, uintptr_t address, int by) {
    if (table == &device_ledger) return; /* no call to `free` is about its addresses */
    size_t cell = filter_cell(address);
    uint64_t bit = 1ull << cell % 64, others = filter[cell / 64] & ~bit;
    table->in_cell[cell] = (uint16_t)(table->in_cell[cell] + by);
    bool is_set = (trace.slots && trace.in_cell[cell]) || (ledger.slots && ledger.in_cell[cell]);
    STORE(filter[cell / 64], is_set ? others | bit : others);
}

static void remove_slot(Table *table, uint32_t hole) {
    Block *slots = table->slots;
    uint32_t last = SLOTS(table) - 1;
    book(table, &slots[hole], -1);
    step_filter(table, slots[hole].address, -1);
    table->block_count--;
    for (uint32_t next = (hole + 1) & last; slots[next].address; next = (next + 1) & last) {
        if (((next - home_of(table, slots[next].address)) & last) >= ((next - hole) & last)) {
            slots[hole] = slots[next];
            hole = next;
        }
    }
    slots[hole].address = 0;
}

/* Makes a sample look as if it had been taken at the table's interval. False if it would not be. */
static bool survives(Table *table, Block *block) {
    if (site_at(table->sites, block->site)->pool >= THREAD) return true;
    float weight = (float)weight_of(block->size, table->counters.interval);
    if (weight <= block->weight) return true;
    if (uniform() > block->weight / weight) return false;
    block->weight = weight;
    return true;
}

static bool stays(Table *table, Block *block) {
    book(table, block, -1);
    bool has_survived = survives(table, block);
    book(table, block, +1);
    return has_survived;
}

static void remove_range(Table *table, uint32_t index) {
    book(table, &table->ranges[index], -1);
    table->ranges[index] = table->ranges[table->range_count - 1];
    STORE(table->range_count, table->range_count - 1);
}

static void thin(Table *table) {
    if (table->counters.interval >= MAX_INTERVAL) return;
    STORE(table->counters.interval, table->counters.interval * 2);
    table->least_interval = table->counters.interval;
    table->counters.thinnings++;
    for (uint32_t slot = 0; slot < SLOTS(table); slot++)
        while (table->slots[slot].address && !stays(table, &table->slots[slot])) remove_slot(table, slot);
    for (uint32_t index = table->range_count; index-- > 0;)
        if (!stays(table, &table->ranges[index])) remove_range(table, index);
}

static bool is_full(const Table *table, bool of_ranges) {
    return of_ranges ? table->range_count == table->most_ranges : table->block_count == SLOTS(table) / 2;
}

/* Only for a table with no ranges, which would lie in the way. */
static void grow(Table *table) {
    size_t count = SLOTS(table), size = count * sizeof(Block);
    Block *old = map_pages(size);
    if (old == MAP_FAILED) return;
    memcpy(old, table->slots, size);
    memset(table->slots, 0, size);
    table->slot_bits++;
    for (const Block *block = old; block < old + count; block++)
        if (block->address) table->slots[slot_of(table, block->address)] = *block;
    unmap_pages(old, size);
}

void table_insert(Table *table, Block block) {
    Pool pool = table->most_ranges ? site_at(table->sites, block.site)->pool : MALLOC;
    bool is_range = pool == MAPPING || pool == SHARED;
    if (is_full(table, is_range)) table->slot_bits < table->most_slot_bits ? grow(table) : thin(table);
    if (is_full(table, is_range)) {
        table->counters.dropped++;
        return;
    }
    /* Once it has been thinned, a sample may come from a gap that was drawn at a shorter interval. */
    if (table->least_interval && !survives(table, &block)) return;
    block.generation = table->generation;
    if (is_range) {
        table->ranges[table->range_count] = block;
        STORE(table->range_count, table->range_count + 1);
    } else {
        uint32_t slot = slot_of(table, block.address);
        if (table->slots[slot].address) { /* released by a call that is not redirected */
            remove_slot(table, slot);
            slot = slot_of(table, block.address);
        }
        table->slots[slot] = block;
        step_filter(table, block.address, +1);
        table->block_count++;
    }
    book(table, &block, +1);
}

static void record(Block block, Pool pool, void *caller) {
    Stack stack;
    stack_capture(&stack);
    table_lock();
    uint32_t as_of = trace.generation;
    if (trace.slots) {
        if (++trace.counters.samples % 64 == 0 && now() > lease_end) STORE(armed, false);
        block.site = sites_find(trace.sites, &stack, pool, caller);
        if (block.site == NO_SITE) {
            trace.counters.dropped++;
        } else {
            if (!stack.depth && pool < THREAD) STORE(orphan, block.site + 1);
            if (is_worth_unwinding(site_at(trace.sites, block.site), (double)block.size * block.weight))
                block.tag = unwind_from(caller);
            if (trace.generation == as_of) table_insert(&trace, block);
        }
    }
    table_unlock();
}

static void record_quietly(Block block, Pool pool, void *caller) {
    if (this_thread.locked) return;
    int saved_errno = errno;
    this_thread.inside = true;
    record(block, pool, caller);
    this_thread.inside = false;
    errno = saved_errno;
}

/* Both allocators hand out multiples of 16 bytes, and malloc adds a header. That counts for small blocks. */
static size_t taken_for(size_t size, Pool pool) {
    return pool > MALLOC || size >= 1024 ? size : (size + (pool == MALLOC ? 8 : 0) + 15) / 16 * 16;
}

void table_sample(uintptr_t address, size_t size, Pool pool, void *caller) {
    uint32_t drawn_at = this_thread.interval;
    this_thread.interval = LOAD(trace.counters.interval);
    this_thread.until_sample = (int64_t)(-log(uniform()) * this_thread.interval);
    if (!drawn_at) { /* the thread's first allocation: no gap had been drawn yet */
        note_allocation((void *)address, size, pool, caller);
        return;
    }
    record_quietly((Block){address, taken_for(size, pool), weight_of(size, drawn_at), 0, 0, 0}, pool, caller);
}

void table_count(uintptr_t key, Pool pool, void *caller) {
    record_quietly((Block){key, 1, 1, 0, 0, 0}, pool, caller);
}

/* A pool's thread has no frames, but the first Python code to run after it is often the call
 * that was waiting for it. That call's stack is elected by majority. */
void table_adopt(void) {
    Stack stack;
    if (this_thread.locked) return;
    int saved_errno = errno;
    stack_capture(&stack);
    table_lock();
    uint32_t waiter = trace.slots && orphan ? sites_find(trace.sites, &stack, PYTHON, NULL) : NO_SITE;
    if (waiter != NO_SITE) {
        Site *site = site_at(trace.sites, orphan - 1);
        if (!site->votes) site->waiter = waiter;
        site->votes += site->waiter == waiter ? 1 : (uint32_t)-1;
    }
    STORE(orphan, 0);
    table_unlock();
    errno = saved_errno;
}

Block *table_find(Table *table, uintptr_t address) {
    Block *block = table->slots ? &table->slots[slot_of(table, address)] : NULL;
    return block && block->address ? block : NULL;
}

Block table_remove(Table *table, uintptr_t address) {
    if (!table->slots) return (Block){0};
    uint32_t slot = slot_of(table, address);
    Block block = table->slots[slot];
    if (block.address) remove_slot(table, slot);
    return block;
}

bool table_take(uintptr_t address, Taken *taken) {
    if (!address || this_thread.locked) return false;
    table_lock();
    Taken found = {table_remove(&trace, address), table_remove(&ledger, address)};
    table_unlock();
    if (taken) *taken = found;
    return found.traced.address || found.recorded.address;
}

/* From the trace alone: the ledger may have been given this very block by a hook further down. */
void table_take_stale(uintptr_t address) {
    if (this_thread.locked) return;
    table_lock();
    table_remove(&trace, address);
    table_unlock();
}

static void put_back(Table *table, const Block *block) {
    if (table->slots && block->address && block->generation == table->generation) table_insert(table, *block);
}

void table_put_back(const Taken *taken) {
    table_lock();
    put_back(&trace, &taken->traced);
    put_back(&ledger, &taken->recorded);
    table_unlock();
}

static void unmap(Table *table, uintptr_t start, uintptr_t end) {
    for (uint32_t index = table->range_count; index-- > 0;) {
        if (index >= table->range_count) continue; /* thinned by an insert below */
        Block head = table->ranges[index], tail = head;
        uintptr_t range_end = head.address + head.size;
        if (range_end <= start || head.address >= end) continue;
        remove_range(table, index);
        if (head.address < start) {
            head.size = start - head.address;
            table_insert(table, head);
        }
        if (range_end > end) {
            tail.address = end;
            tail.size = range_end - end;
            table_insert(table, tail);
        }
    }
}

void table_unmap(uintptr_t start, size_t size) {
    if (!(LOAD(trace.range_count) || LOAD(ledger.range_count)) || this_thread.locked) return;
    uintptr_t page = (uintptr_t)getpagesize(), end = start + (size + page - 1) / page * page;
    table_lock();
    unmap(&trace, start, end);
    unmap(&ledger, start, end);
    table_unlock();
}

static size_t mapped_bytes(const Table *table) {
    return ((1u << table->most_slot_bits) + table->most_ranges) * sizeof(Block) + (sizeof(uint16_t) << FILTER_BITS);
}

static void release(Table *table) {
    if (table == &trace) {
        STORE(armed, false);
        STORE(orphan, 0);
    }
    if (!table->slots) return;
    for (size_t word = 0; table != &device_ledger && word < sizeof filter / sizeof *filter; word++)
        for (uint64_t bits = filter[word]; bits; bits &= bits - 1) {
            size_t cell = 64 * word + (size_t)__builtin_ctzll(bits);
            const Table *other = table == &trace ? &ledger : &trace;
            if (!(other->slots && other->in_cell[cell])) STORE(filter[word], filter[word] & ~(1ull << cell % 64));
        }
    unmap_pages(table->slots, mapped_bytes(table));
    sites_close(table->sites);
    STORE(table->slots, NULL);
    STORE(table->range_count, 0);
    table->sites = NULL;
    table->bytes = table->block_count = table->least_interval = 0;
    table->generation++;
}

bool table_open(Table *table) {
    table_lock();
    release(table);
    table->counters.samples = table->counters.thinnings = table->counters.dropped = 0;
    Block *memory = map_pages(mapped_bytes(table));
    if (memory != MAP_FAILED) {
        table->slot_bits = table->first_slot_bits;
        table->ranges = memory + (1u << table->most_slot_bits);
        table->in_cell = (uint16_t *)(table->ranges + table->most_ranges);
        STORE(table->slots, memory);
        if (!(table->sites = sites_open())) release(table);
    }
    bool opened = table->slots;
    table_unlock();
    return opened;
}

void table_close(Table *table) {
    table_lock();
    release(table);
    table_unlock();
}

/* A table that is never closed would gather every stack that the program has ever had. */
void table_drop_unused_sites(Table *table, uint32_t *also_used) {
    Sites *kept = sites_open();
    if (!kept) return;
    table->generation++;
    for (uint32_t at = 0; at < SLOTS(table) + table->range_count; at++) { /* the ranges follow the slots */
        Block *block = &table->slots[at];
        if (!block->address) continue;
        block->site = sites_copy(kept, table->sites, block->site);
        block->generation = table->generation;
    }
    if (also_used) *also_used = sites_copy(kept, table->sites, *also_used);
    sites_close(table->sites);
    table->sites = kept;
}

/* Sampling stops by itself when the lease ends, so an abandoned trace costs next to nothing. */
void table_renew(uint32_t interval, double lease_seconds) {
    table_lock();
    STORE(trace.counters.interval, interval > trace.least_interval ? interval : trace.least_interval);
    lease_end = now() + lease_seconds;
    table_unlock();
}

Counters table_counters(void) {
    table_lock();
    Counters copy = trace.counters;
    table_unlock();
    return copy;
}

static size_t reserved_by(const Table *table) { return table->slots ? mapped_bytes(table) + sites_reserved_bytes() : 0; }

size_t table_reserved_bytes(void) { return reserved_by(&trace) + reserved_by(&ledger) + reserved_by(&device_ledger); }

size_t table_copy_blocks(const Table *table, Block *out, size_t most) {
    size_t count = 0;
    table_lock();
    for (uint32_t at = 0; table->slots && at < SLOTS(table) + table->range_count && count < most; at++)
        if (table->slots[at].address) out[count++] = table->slots[at];
    table_unlock();
    return count;
}

static void before_fork(void) {
    table_lock();
    unwind_wait_for_others();
}

static void in_child(void) {
    release(&trace);
    release(&ledger);
    release(&device_ledger);
    unwind_forget_others();
    this_thread.random = 0;
    table_unlock();
}

void table_init(void) { pthread_atfork(before_fork, table_unlock, in_child); }
