/* The ledger's choice of blocks. A block is allocated before its pages are taken, so a sampler that
 * waited for memory to rise would miss the one large array that ends a run. */
#include "recorder.h"

#include <math.h>

Refusal refusal;

static void enter(Block block, Pool pool, void *caller) {
    Stack stack;
    stack_capture(&stack);
    double time = seconds_on(CLOCK_REALTIME);
    table_lock();
    block.site = ledger.slots ? sites_find(ledger.sites, &stack, pool, caller) : NO_SITE;
    if (block.site != NO_SITE && block.address) {
        site_at(ledger.sites, block.site)->sampled_at = time;
        table_insert(&ledger, block);
    } else if (block.site != NO_SITE) {
        refusal = (Refusal){block.size, time, block.site};
    }
    /* A table that was thinned for a peak becomes fine again once that has passed. */
    if (ledger.least_interval && ledger.bytes < 256.0 * ledger.counters.interval) {
        ledger.counters.interval /= 2;
        if (ledger.counters.interval == LEDGER_INTERVAL) ledger.least_interval = 0;
    }
    double bytes = ledger.bytes;
    table_unlock();
    if (block.address) recorder_notice_rise(bytes);
    else recorder_notice_refusal();
}

/* For a block that did not pass. It is null if the allocation failed. */
void ledger_sample(void *address, size_t size, Pool pool, void *caller) {
    int saved_errno = errno;
    bool is_large = size >= LEDGER_INTERVAL, is_sample = is_large || this_thread.has_drawn;
    if (!is_large) {
        this_thread.until_record = (size_t)(-log(uniform()) * LEDGER_INTERVAL) + 1;
        this_thread.has_drawn = true;
    }
    if (is_sample && LOAD(ledger.slots) && !this_thread.is_ours && !this_thread.locked)
        enter((Block){(uintptr_t)address, size, is_large ? 1 : weight_of(size, LEDGER_INTERVAL), 0, 0, 0}, pool, caller);
    errno = saved_errno;
}
