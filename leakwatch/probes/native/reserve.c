/* Address space that is reserved for our own threads under `ulimit -v` or `-d`. They share the program's heap, and need
 * some memory to explain why it ran out. The reserve is released a piece at a time, when one of their allocations
 * fails, so that the program does not take it first. */
#include "sampler.h"

#include <errno.h>
#include <sys/resource.h>

#include "kernel.h"

#define PIECE_BYTES ((size_t)1 << 20)
#define PIECES 8

static char *reserve;
static uint32_t pieces_left;

static bool is_limited(int resource) {
    struct rlimit limit;
    return !getrlimit(resource, &limit) && limit.rlim_cur != RLIM_INFINITY;
}

/* Takes the reserve once per recording, as soon as such a limit is set. */
void reserve_take_if_limited(void) {
    if (reserve || !(is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA))) return;
    char *pages = map_pages(PIECES * PIECE_BYTES);
    if (pages == MAP_FAILED) return;
    reserve = pages;
    STORE_IN_ORDER(pieces_left, PIECES);
}

static bool give_up_a_piece(void) {
    uint32_t left = LOAD_IN_ORDER(pieces_left);
    while (left && !REPLACE(pieces_left, left, left - 1)) continue;
    if (left) unmap_pages(reserve + (left - 1) * PIECE_BYTES, PIECE_BYTES);
    return left;
}

/* Call after an allocation has failed. Returns true if a piece was released, so that a retry may work. */
bool reserve_makes_room_for(size_t size) {
    return this_thread.is_ours && errno == ENOMEM && size <= reserve_bytes() && give_up_a_piece();
}

void reserve_give_up(void) {
    while (give_up_a_piece()) continue;
    reserve = NULL;
}

size_t reserve_bytes(void) { return LOAD(pieces_left) * PIECE_BYTES; }
