/* Native stacks. A line's blocks may all come through one wrapper, and most may be freed again. So each stack is stored
 * with its block, and only the stacks of live blocks are reported.
 *
 * The compiler's unwinder is not safe here. It waits for the loader's lock, and it can crash on whatever lies above a
 * greenlet's or a coroutine's first frame. This one takes no lock, and has the kernel make every read. */
#include "unwind.h"

#include <errno.h>
#include <string.h>

#include "kernel.h"
#include "loader.h"

/* Unwinding is slow. So it begins once a site holds FIRST_AT_SAMPLES samples' worth, and is then done for a few blocks
 * each time that the site has grown by RISE, which only a leak keeps doing. */
#define FIRST_AT_SAMPLES 8
#define RISE 1.2
#define MOST_PER_RISE 8

#define MOST_OWN_FRAMES 16
#define KNOWN_RULE_BITS 12
/* AArch64 keeps a return address's signature in the bits above these. */
#define ADDRESS_MASK ((1ull << 48) - 1)

bool is_unwinding_refused;

/* A cache that threads write with no lock. A half-written entry fails its check. */
static struct {
    uint64_t check, rule;
} known_rules[1 << KNOWN_RULE_BITS];

/* `bytes` is what the new sample represents. A race here costs only one unwind more or fewer. */
bool is_worth_unwinding(Site *site, double bytes) {
    bool is_large = site->pool == THREAD || site->bytes + bytes >= FIRST_AT_SAMPLES * (double)trace.counters.interval;
    if (is_large && site->bytes + bytes >= RISE * site->unwound_at_bytes) {
        site->unwound_at_bytes = (float)(site->bytes + bytes);
        site->unwinds_left = site->rises += site->rises < MOST_PER_RISE;
    }
    uint8_t left = LOAD(site->unwinds_left);
    if (left) STORE(site->unwinds_left, left - 1);
    return left;
}

/* The window is aligned, so that it lies within one page. */
static bool fill_window(Reader *reader) {
    reader->window_start = reader->position / sizeof reader->window * sizeof reader->window;
    reader->window_end = reader->window_start + sizeof reader->window;
    if (copy_own_memory(reader->pid, reader->window, reader->window_start, sizeof reader->window)) return true;
    if (errno == EPERM || errno == ENOSYS) STORE(is_unwinding_refused, true);
    return false;
}

uint64_t read_unsigned(Reader *reader, size_t size) {
    uint64_t value = 0;
    for (size_t at = 0; at < size && !reader->has_failed; at++, reader->position++) {
        if (reader->position < reader->window_start || reader->position >= reader->window_end)
            reader->has_failed = !fill_window(reader);
        value |= (uint64_t)reader->window[reader->position - reader->window_start] << 8 * at;
    }
    return reader->has_failed ? 0 : value;
}

static uintptr_t word_at(Reader *reader, uintptr_t address) {
    reader->position = address;
    return read_unsigned(reader, sizeof(uintptr_t));
}

static UnwindRule rule_for_return_to(Reader *reader, uintptr_t address) {
    uint64_t key = spread(address + (loader_unloads() << 48));
    __auto_type known = &known_rules[key >> (64 - KNOWN_RULE_BITS)];
    UnwindRule rule = {.bits = LOAD(known->rule)};
    if ((LOAD(known->check) ^ rule.bits) == key) return rule;
    const ListedLibrary *library = listed_library_at(address);
    if (!library) return (UnwindRule){.bits = 0};
    /* A return address can lie just past the end of its function. */
    rule = unwind_rule_at(reader, library->eh_frame_header, address - 1);
    STORE(known->rule, rule.bits);
    STORE(known->check, key ^ rule.bits);
    return rule;
}

/* Stores this thread's native stack from `caller` outwards. Returns its number, or 0. */
NOINLINE uint32_t unwind_from(Sites *store, void *caller) {
    if (LOAD(is_unwinding_refused)) return 0;
    Reader reader = {.pid = getpid()};
    NativeStack stack = {.addresses = {caller}};
    uintptr_t address = (uintptr_t)__builtin_return_address(0) & ADDRESS_MASK, stack_pointer = (uintptr_t)__builtin_dwarf_cfa();
    uintptr_t frame_pointer = *(uintptr_t *)__builtin_frame_address(0);
    for (int depth = 0, own_frames = 0; address && depth < NATIVE_DEPTH && own_frames < MOST_OWN_FRAMES;) {
        if (depth || address == (uintptr_t)caller) stack.addresses[depth++] = (void *)address;
        else own_frames++;
        UnwindRule rule = rule_for_return_to(&reader, address);
        uintptr_t callers = (rule.is_from_frame_pointer ? frame_pointer : stack_pointer) + (uintptr_t)rule.offset;
        if (!rule.return_address_at || callers <= stack_pointer) break;
        stack_pointer = callers;
        if (rule.frame_pointer_at) frame_pointer = word_at(&reader, callers + (uintptr_t)rule.frame_pointer_at);
        address = word_at(&reader, callers + (uintptr_t)rule.return_address_at) & ADDRESS_MASK;
    }
    return native_stack_find(store, &stack);
}

/* The commonest stack among a site's live blocks, or 0 if none has one. Needs the tables' lock. */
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
