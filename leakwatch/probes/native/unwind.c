/* Native stacks. One line's blocks may all come through the same wrapper, and most may be freed
 * again, so a stack is kept with its block, and only those of live blocks are given. */
#include "sampler.h"

#include <unistd.h>
#include <unwind.h>

/* Unwinding is slow. So it begins once a site holds this many samples' worth, and is done for a few
 * blocks each time that the site has grown by this factor, which only a leak goes on doing. */
#define FIRST_AT_SAMPLES 8
#define RISE 1.2
#define MOST_PER_RISE 8

static uint32_t unwinding; /* how many threads are */

/* Needs the lock. `bytes` is what the new block stands for. */
bool is_worth_unwinding(Site *site, double bytes) {
    bool is_large = site->pool == THREAD || site->bytes + bytes >= FIRST_AT_SAMPLES * (double)trace.counters.interval;
    if (is_large && site->bytes + bytes >= RISE * site->unwound_at_bytes) {
        site->unwound_at_bytes = (float)(site->bytes + bytes);
        site->unwinds_left = site->rises += site->rises < MOST_PER_RISE;
    }
    return site->unwinds_left && site->unwinds_left--;
}

typedef struct {
    NativeStack stack;
    int depth;
} Unwound;

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *context, void *argument) {
    Unwound *unwound = argument;
    void *address = (void *)_Unwind_GetIP(context);
    if (unwound->depth || address == unwound->stack.addresses[0]) /* skip our own frames */
        unwound->stack.addresses[unwound->depth++] = address;
    return unwound->depth < NATIVE_DEPTH ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* The number of this thread's native stack in the trace, or 0. Needs the lock, and lets go of it
 * meanwhile: the unwinder may wait for the loader, whose holder may be waiting in a hook. So the
 * trace may have ended by the time that this returns. */
uint32_t unwind_from(void *caller) {
    Unwound unwound = {.stack.addresses = {caller}};
    __atomic_add_fetch(&unwinding, 1, __ATOMIC_RELAXED);
    table_unlock();
    _Unwind_Backtrace(add_frame, &unwound);
    __atomic_sub_fetch(&unwinding, 1, __ATOMIC_RELEASE);
    table_lock();
    return trace.slots ? native_stack_find(trace.sites, &unwound.stack) : 0;
}

/* Among a site's live blocks; 0 if none of them has one. Needs the lock. */
uint32_t commonest_native_stack(uint32_t site) {
    uint16_t counts[MAX_NATIVE_STACKS + 1] = {0};
    uint32_t commonest = 0, slots = trace.slots ? (1u << trace.slot_bits) + trace.range_count : 0;
    for (uint32_t at = 0; at < slots; at++) { /* the ranges follow the slots */
        const Block *block = &trace.slots[at];
        uint32_t number = block->tag % (1 << NATIVE_STACK_BITS);
        if (block->address && block->site == site && number && ++counts[number] > counts[commonest]) commonest = number;
    }
    return commonest;
}

/* Before a fork: a thread in the unwinder holds locks that the child could never release. */
void unwind_wait_for_others(void) {
    for (int waited = 0; waited < 1000 && LOAD(unwinding); waited++) usleep(100);
}

void unwind_forget_others(void) { unwinding = 0; }
