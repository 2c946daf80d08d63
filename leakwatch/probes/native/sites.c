/* Allocation sites: each distinct stack, with its frames' text copied out of the interpreter,
 * since a code object may be gone, and its address reused, by the time a site is read. */
#include "sampler.h"

#include <string.h>
#include <sys/mman.h>

#define MAX_FRAMES (1 << 15)
#define MAX_LINKS (1 << 21)
#define MAX_TEXT (1 << 22)

/* Mapped as a whole, but the arrays fill from the front, so only the used pages are resident. */
static struct {
    uint32_t site_count, frame_count, link_count, text_size;
    uint32_t site_index[2 * MAX_SITES], frame_index[2 * MAX_FRAMES]; /* position + 1 */
    Site sites[MAX_SITES];
    Frame frames[MAX_FRAMES];
    uint32_t links[MAX_LINKS];
    char text[MAX_TEXT];
} *store;

bool sites_open(void) {
    void *memory =
        mmap(NULL, sizeof *store, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    store = memory == MAP_FAILED ? NULL : memory;
    if (store) madvise(store, sizeof *store, MADV_NOHUGEPAGE);
    return store;
}

void sites_close(void) {
    if (store) munmap(store, sizeof *store);
    store = NULL;
}

size_t sites_reserved_bytes(void) { return sizeof *store; }
uint32_t sites_count(void) { return store ? store->site_count : 0; }
uint32_t frames_count(void) { return store ? store->frame_count : 0; }
Site *site_at(uint32_t index) { return &store->sites[index]; }
const uint32_t *site_frames(const Site *site) { return &store->links[site->first_frame]; }
const Frame *frame_at(uint32_t index) { return &store->frames[index]; }

static bool keep_text(Text *text) {
    size_t size = (size_t)text->length * (size_t)text->kind, padded = (size + 3) / 4 * 4;
    if (padded > MAX_TEXT - store->text_size) return false;
    text->data = memcpy(store->text + store->text_size, text->data, size);
    store->text_size += (uint32_t)padded;
    return true;
}

static bool find_frame(const Stack *stack, int index, uint32_t *found) {
    uint64_t key = stack_frame_key(stack, index);
    uint32_t slot = (uint32_t)(key >> 32) % (2 * MAX_FRAMES);
    while (store->frame_index[slot] && store->frames[store->frame_index[slot] - 1].key != key)
        slot = (slot + 1) % (2 * MAX_FRAMES);
    if (!store->frame_index[slot]) {
        if (store->frame_count == MAX_FRAMES) return false;
        Frame *frame = &store->frames[store->frame_count];
        frame->key = key;
        stack_describe(stack, index, frame);
        if (!keep_text(&frame->file) || !keep_text(&frame->function)) return false;
        store->frame_index[slot] = ++store->frame_count;
    }
    *found = store->frame_index[slot] - 1;
    return true;
}

uint32_t sites_find(const Stack *stack, Pool pool, void *caller) {
    uint64_t key = spread(stack->key ^ spread((uintptr_t)caller * 8 + pool));
    uint32_t slot = (uint32_t)(key >> 32) % (2 * MAX_SITES);
    for (; store->site_index[slot]; slot = (slot + 1) % (2 * MAX_SITES))
        if (store->sites[store->site_index[slot] - 1].key == key)
            return store->site_index[slot] - 1;

    if (store->site_count == MAX_SITES || store->link_count + MAX_DEPTH > MAX_LINKS)
        return NO_SITE;
    for (int index = 0; index < stack->depth; index++)
        if (!find_frame(stack, index, &store->links[store->link_count + (uint32_t)index]))
            return NO_SITE;
    store->sites[store->site_count] = (Site){
        .key = key,
        .first_frame = store->link_count,
        .depth = (uint16_t)stack->depth,
        .pool = (uint8_t)pool,
        .native = {caller},
    };
    store->link_count += (uint32_t)stack->depth;
    store->site_index[slot] = ++store->site_count;
    return store->site_count - 1;
}
