/* Allocation sites: each distinct stack, with its frames' text copied out of the interpreter,
 * since a code object may be gone, and its address reused, by the time a site is read. */
#include "sampler.h"

#include <string.h>

#include "kernel.h"

#define MAX_LINKS (1 << 21)
#define MAX_TEXT (1 << 22)

/* Mapped as a whole, but the arrays fill from the front, so only the used pages are resident. */
struct Sites {
    uint32_t site_count, frame_count, link_count, text_size, native_count;
    uint16_t native_index[2 * MAX_NATIVE_STACKS];
    uint32_t site_index[2 * MAX_SITES], frame_index[2 * MAX_FRAMES]; /* position + 1 */
    Site sites[MAX_SITES];
    Frame frames[MAX_FRAMES];
    uint32_t links[MAX_LINKS];
    char text[MAX_TEXT];
    NativeStack native_stacks[MAX_NATIVE_STACKS];
};

Sites *sites_open(void) {
    void *memory = map_pages(sizeof(Sites));
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, sizeof(Sites), MADV_NOHUGEPAGE);
    return memory;
}

void sites_close(Sites *store) {
    if (store) unmap_pages(store, sizeof *store);
}

size_t sites_reserved_bytes(void) { return sizeof(Sites); }
uint32_t sites_count(const Sites *store) { return store ? store->site_count : 0; }
uint32_t frames_count(const Sites *store) { return store ? store->frame_count : 0; }
Site *site_at(Sites *store, uint32_t index) { return &store->sites[index]; }
const uint32_t *site_frames(const Sites *store, const Site *site) { return &store->links[site->first_frame]; }
const Frame *frame_at(const Sites *store, uint32_t index) { return &store->frames[index]; }

static bool keep_text(Sites *store, Text *text) {
    size_t size = (size_t)text->length * (size_t)text->kind, padded = (size + 3) / 4 * 4;
    if (padded > MAX_TEXT - store->text_size) return false;
    text->data = memcpy(store->text + store->text_size, text->data, size);
    store->text_size += (uint32_t)padded;
    return true;
}

/* The entry of the index that has this key, or the empty one where it belongs. */
static uint32_t *frame_entry(Sites *store, uint64_t key) {
    uint32_t slot = (uint32_t)(key >> 32) % (2 * MAX_FRAMES);
    while (store->frame_index[slot] && store->frames[store->frame_index[slot] - 1].key != key)
        slot = (slot + 1) % (2 * MAX_FRAMES);
    return &store->frame_index[slot];
}

static uint32_t *site_entry(Sites *store, uint64_t key) {
    uint32_t slot = (uint32_t)(key >> 32) % (2 * MAX_SITES);
    while (store->site_index[slot] && store->sites[store->site_index[slot] - 1].key != key)
        slot = (slot + 1) % (2 * MAX_SITES);
    return &store->site_index[slot];
}

static bool add_frame(Sites *store, uint32_t *entry, Frame frame) {
    if (store->frame_count == MAX_FRAMES || !keep_text(store, &frame.file) || !keep_text(store, &frame.function))
        return false;
    store->frames[store->frame_count] = frame;
    *entry = ++store->frame_count;
    return true;
}

/* Its frames must be in the links that come next. */
static void add_site(Sites *store, uint32_t *entry, Site site) {
    site.first_frame = store->link_count;
    store->link_count += site.depth;
    store->sites[store->site_count] = site;
    *entry = ++store->site_count;
}

uint32_t sites_find(Sites *store, const Stack *stack, Pool pool, void *caller) {
    uint64_t key = spread(stack->key ^ spread(spread((uintptr_t)caller) + pool));
    uint32_t *entry = site_entry(store, key);
    if (*entry) return *entry - 1;
    if (store->site_count == MAX_SITES || store->link_count + MAX_DEPTH > MAX_LINKS) return NO_SITE;
    for (int index = 0; index < stack->depth; index++) {
        Frame frame = {.key = stack_frame_key(stack, index)};
        uint32_t *known = frame_entry(store, frame.key);
        if (!*known) {
            stack_describe(stack, index, &frame);
            if (!add_frame(store, known, frame)) return NO_SITE;
        }
        store->links[store->link_count + (uint32_t)index] = *known - 1;
    }
    add_site(store, entry, (Site){.key = key, .depth = (uint16_t)stack->depth, .pool = (uint8_t)pool, .caller = caller});
    return *entry - 1;
}

const NativeStack *native_stack_at(const Sites *store, uint32_t number) {
    return store && number && number <= store->native_count ? &store->native_stacks[number - 1] : NULL;
}

uint32_t native_stack_find(Sites *store, const NativeStack *stack) {
    uint64_t key = 0;
    for (int at = 0; at < NATIVE_DEPTH; at++) key = spread(key ^ key >> 32 ^ (uintptr_t)stack->addresses[at]);
    uint32_t slot = (uint32_t)(key >> 32) % (2 * MAX_NATIVE_STACKS);
    while (store->native_index[slot] && memcmp(native_stack_at(store, store->native_index[slot]), stack, sizeof *stack))
        slot = (slot + 1) % (2 * MAX_NATIVE_STACKS);
    if (!store->native_index[slot] && store->native_count < MAX_NATIVE_STACKS) {
        store->native_stacks[store->native_count] = *stack;
        store->native_index[slot] = (uint16_t)++store->native_count;
    }
    return store->native_index[slot];
}

/* Into a store that has only copies from the other, and so has room. */
uint32_t sites_copy(Sites *store, const Sites *from, uint32_t index) {
    const Site *site = &from->sites[index];
    uint32_t *entry = site_entry(store, site->key);
    if (*entry) return *entry - 1;
    for (uint32_t at = 0; at < site->depth; at++) {
        const Frame *frame = frame_at(from, site_frames(from, site)[at]);
        uint32_t *known = frame_entry(store, frame->key);
        if (!*known) add_frame(store, known, *frame);
        store->links[store->link_count + at] = *known - 1;
    }
    add_site(store, entry, *site);
    return *entry - 1;
}
