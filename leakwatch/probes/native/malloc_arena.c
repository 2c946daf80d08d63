/* Makes our threads use malloc's main arena. At a thread's first malloc or free, glibc would give it its own arena,
 * which takes 64 MiB of address space for good. M_ARENA_MAX would limit the program's threads too, so we set the
 * thread's `thread_arena` variable instead. That variable and the main arena are found by searching for their contents.
 * If either is not found, nothing is written. */
#include "loader.h"

#include <gnu/libc-version.h>
#include <stdlib.h>
#include <string.h>

#define BINS 127
#define ARENA_HEAD_BYTES 256 /* at least the size of an arena's fields before its bins */
/* Added to the arena's thread count, since glibc aborts if our exiting threads take that below 0. */
#define MANY_THREADS ((size_t)1 << 40)

/* The end of `struct malloc_state` in glibc's malloc.c, as it has been since 2.23. */
typedef struct {
    uintptr_t last_bin[2]; /* never used, and so linked to itself */
    uint32_t bin_map[4];
    uintptr_t next, next_free;
    size_t attached_threads, system_bytes, most_system_bytes;
} ArenaEnd;

typedef struct {
    const uintptr_t *thread_words; /* libc's thread-local variables, for the calling thread */
    size_t thread_word_count;
    uintptr_t data_start, data_end;
} Libc;

static uintptr_t main_arena;
static ArenaEnd *main_arena_end;
static ptrdiff_t choice_offset; /* of `thread_arena` from `this_thread`: the same in every thread */

static int find_libc(struct dl_phdr_info *info, size_t size, void *argument) {
    Libc *libc = argument;
    Library library = library_of(info);
    if (!is_named(&library, "libc.so")) return 0;
    libc->thread_words = info->dlpi_tls_data;
    for (const ElfW(Phdr) *each = library.headers; each < library.headers + library.header_count; each++) {
        if (each->p_type == PT_TLS) libc->thread_word_count = each->p_memsz / sizeof(uintptr_t);
        if (each->p_type != PT_LOAD || !(each->p_flags & PF_W)) continue;
        libc->data_start = library.base + each->p_vaddr;
        libc->data_end = libc->data_start + each->p_filesz;
    }
    return 1;
}

/* An empty bin links to itself, as if it were a block whose two links lie 16 bytes in. */
static bool is_empty_bin(const uintptr_t *bin) { return bin[0] == (uintptr_t)bin - 16 && bin[1] == bin[0]; }

static ArenaEnd *find_main_arena_end(const Libc *libc) {
    uintptr_t *last = NULL;
    for (uintptr_t at = (libc->data_start + 7) / 8 * 8; at + sizeof(ArenaEnd) <= libc->data_end; at += 8)
        if (is_empty_bin((uintptr_t *)at)) last = (uintptr_t *)at;
    ArenaEnd *end = (ArenaEnd *)last;
    bool is_plausible = end && end->attached_threads < 65536 && end->most_system_bytes >= 65536 &&
                        end->next && end->next % 8 == 0;
    return is_plausible ? end : NULL;
}

/* The arenas are linked in a ring. Each but the main one starts just past a multiple of its size. */
static bool is_other_arena(uintptr_t address) { return address % (1 << 20) && address % (1 << 20) < 256; }

static void find_choice(const Libc *libc, ArenaEnd *end) {
    uintptr_t first_bin = (uintptr_t)end - (BINS - 1) * sizeof end->last_bin, arena = end->next, others[256];
    size_t other_count = 0;
    /* The main arena's start is not known until the ring leads back to it. */
    for (; arena >= first_bin || arena < first_bin - ARENA_HEAD_BYTES; other_count++) {
        if (!is_other_arena(arena) || other_count == sizeof others / sizeof *others) return;
        others[other_count] = arena;
        const uintptr_t *bin = (uintptr_t *)(arena + ARENA_HEAD_BYTES + (BINS - 1) * sizeof end->last_bin);
        while (bin > (uintptr_t *)arena && !is_empty_bin(bin)) bin--;
        arena = bin > (uintptr_t *)arena ? ((ArenaEnd *)bin)->next : 0;
    }
    for (const uintptr_t *word = libc->thread_words; word < libc->thread_words + libc->thread_word_count; word++) {
        bool is_choice = *word == arena;
        for (size_t at = 0; at < other_count; at++) is_choice |= *word == others[at];
        if (!is_choice) continue;
        choice_offset = (char *)word - (char *)&this_thread;
        main_arena_end = end;
        main_arena = arena;
    }
}

/* Call this on a thread that has already called malloc. */
void malloc_arena_find(void) {
    Libc libc = {0};
    if (strverscmp(gnu_get_libc_version(), "2.26") < 0) return;
    loader_enter();
    dl_iterate_phdr(find_libc, &libc);
    loader_leave();
    ArenaEnd *end = libc.thread_words ? find_main_arena_end(&libc) : NULL;
    if (end) find_choice(&libc, end);
}

/* Call this on a new thread, before it calls malloc or free. */
void malloc_arena_share(void) {
    uintptr_t *choice = (uintptr_t *)((uintptr_t)&this_thread + (uintptr_t)choice_offset);
    if (!main_arena || *choice) return;
    if (LOAD(main_arena_end->attached_threads) < MANY_THREADS / 2) FETCH_ADD(main_arena_end->attached_threads, MANY_THREADS);
    *choice = main_arena;
}
