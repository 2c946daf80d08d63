/* A bit filter that lets nearly every `free` skip the tables with one memory read. That read is most of the hooks' cost
 * unless it hits the L1 cache, so a program with few sampled blocks uses a small filter. Every size of filter is kept
 * up to date, since a hook may read any of them. */
#include "sampler.h"

#include <string.h>

#define SMALLEST_SIZE 2048
#define BITS_PER_BLOCK 64

HOT size_t filter_size = SMALLEST_SIZE;
/* The linker puts this section after the other hot data, so the small filters share its page. */
__attribute__((section("hot_filters"))) uint64_t filters[2 * FILTER_CELLS / 64];
static uint16_t blocks_in_cell[FILTER_CELLS];
static size_t block_count;

static void set_bit(size_t bit, bool is_set) {
    uint64_t mask = 1ull << bit % 64, word = filters[bit / 64];
    STORE(filters[bit / 64], is_set ? word | mask : word & ~mask);
}

static void count(uintptr_t address, int by) {
    bool is_set = blocks_in_cell[filter_cell(address, FILTER_CELLS)] += by;
    for (size_t size = FILTER_CELLS; size >= SMALLEST_SIZE; size /= 2) {
        size_t bit = size + filter_cell(address, size);
        set_bit(bit, is_set);
        is_set |= filter_has(bit ^ size / 2); /* these two bits map to one in the next size down */
    }
    block_count += (size_t)by;
    size_t size = filter_size, wanted = BITS_PER_BLOCK * block_count;
    if (size < wanted && size < FILTER_CELLS) STORE(filter_size, size * 2);
    if (size > 4 * wanted && size > SMALLEST_SIZE) STORE(filter_size, size / 2);
}

void filter_add(uintptr_t address) { count(address, +1); }
void filter_remove(uintptr_t address) { count(address, -1); }

/* For a forked child. It writes only pages that have bits set, to keep sharing the others. A count that was being
 * raised at the fork may remain, which only costs `free` a needless look-up. */
void filter_clear(void) {
    for (size_t word = 0; word < sizeof filters / sizeof *filters; word++) {
        if (!filters[word]) continue;
        if (64 * word >= FILTER_CELLS) memset(&blocks_in_cell[64 * word - FILTER_CELLS], 0, 64 * sizeof *blocks_in_cell);
        filters[word] = 0;
    }
    block_count = 0;
    filter_size = SMALLEST_SIZE;
}
