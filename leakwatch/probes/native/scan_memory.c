/* Reads this process's memory for a scan, and finds glibc's blocks in it. See "malloc_chunk details" in its malloc.c.
 * What is not recognised as a block is later searched as a root, which can only make lost memory look kept. */
#include "scan.h"

#include <sys/resource.h>

#include "kernel.h"
#include "loader.h"

enum { PREVIOUS_IN_USE = 1, IS_MAPPED = 2, FLAGS = 7, HEADER_BYTES = 16, LEAST_CHUNK_BYTES = 32 };
/* Each heap of an arena other than the main one starts at a multiple of this, with a `heap_info`. */
#define HEAP_ALIGNMENT ((uintptr_t)64 << 20)
/* After a header that makes no sense, the walk goes on where this many follow each other. */
#define HEADERS_IN_A_ROW 6

void scan_exclude(Scan *scan, const void *start, size_t size) {
    if (start && scan->excluded_count < MOST_EXCLUDED)
        scan->excluded[scan->excluded_count++] = (Range){(uintptr_t)start, (uintptr_t)start + size};
}

bool scan_is_over(Scan *scan) {
    size_t bytes = scan->chunks.size + COUNT(scan->chunks, Chunk) * sizeof(uint32_t) + scan->put_off.size + scan->roots.size +
                   scan->objects.size;
    return scan->has_given_up |= bytes > scan->most_bytes || thread_seconds() > scan->deadline;
}

/* This writes to our buffer, where `process_vm_readv` would read the program's pages. The kernel pins the far side's
 * pages, and since Linux 5.19 that makes a forked worker copy each page that it shares with its parent. */
size_t scan_read(Scan *scan, const struct iovec *pieces, size_t count, void *into) {
    struct iovec buffer = {into, 0};
    for (size_t at = 0; at < count; at++) buffer.iov_len += pieces[at].iov_len;
    long copied = syscall(SYS_process_vm_writev, (long)scan->pid, pieces, (long)count, &buffer, 1L, 0L);
    if (copied < 0 && errno != EFAULT) scan->has_given_up = true;
    return (size_t)Py_MAX(copied, 0);
}

static void blank_excluded(const Scan *scan, uintptr_t start) {
    for (const Range *each = scan->excluded; each < scan->excluded + scan->excluded_count; each++) {
        uintptr_t from = Py_MAX(each->start, start), to = Py_MIN(each->end, start + WINDOW_BYTES);
        if (from < to) memset(scan->window.data + (from - start), 0, to - from);
    }
}

/* `mincore` stops at the first gap. If it is refused, all memory would read as zeros and every block seem lost. */
static void find_resident(Scan *scan, uintptr_t from, uintptr_t to, unsigned char *resident) {
    size_t page = (size_t)getpagesize();
    if (!mincore((void *)from, to - from, resident)) return;
    for (; from < to; from += page)
        if (mincore((void *)from, page, resident++) && errno != ENOMEM) scan->has_given_up = true;
}

bool scan_is_mapped(uintptr_t address) {
    size_t page = (size_t)getpagesize();
    return !mincore((void *)(address / page * page), page, &(unsigned char){0});
}

/* Reading a page that was never written would make the kernel map one. */
static bool load_window(Scan *scan, uintptr_t start) {
    size_t page = (size_t)getpagesize();
    uintptr_t from = scan->loaded.start, to = scan->loaded.end;
    unsigned char resident[WINDOW_BYTES / 4096] = {0};
    bool has_any = false;
    find_resident(scan, from, to, resident);
    for (uintptr_t at = from, end; at < to; at = end + page) {
        for (end = at; end < to && resident[(end - from) / page] & 1;) end += page;
        if (end == at) continue;
        if (!has_any) memset(scan->window.data, 0, WINDOW_BYTES);
        has_any = true;
        size_t copied = scan_read(scan, &(struct iovec){(void *)at, end - at}, 1, scan->window.data + (at - start));
        end = at + copied / page * page; /* goes on after a page that has been unmapped meanwhile */
    }
    return has_any;
}

const Region *scan_region_from(const Column *regions, uintptr_t address) {
    size_t low = 0, high = COUNT(*regions, Region);
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ITEMS(*regions, Region)[middle].end <= address) low = middle + 1;
        else high = middle;
    }
    return low < COUNT(*regions, Region) ? &ITEMS(*regions, Region)[low] : NULL;
}

const Region *scan_region_at(const Scan *scan, uintptr_t address) {
    const Region *region = scan_region_from(&scan->regions, address);
    return region && region->start <= address ? region : NULL;
}

const uintptr_t *scan_window(Scan *scan, uintptr_t address) {
    if (address < scan->loaded.start || address >= scan->loaded.end) {
        const Region *region = scan_region_at(scan, address);
        uintptr_t start = address / WINDOW_BYTES * WINDOW_BYTES;
        if (!region || scan_is_over(scan)) return NULL;
        scan->loaded = (Range){Py_MAX(start, region->start), Py_MIN(start + WINDOW_BYTES, region->end)};
        scan->is_window_empty = !load_window(scan, start);
        if (!scan->is_window_empty) blank_excluded(scan, start);
    }
    return scan->is_window_empty ? NULL : ITEMS(scan->window, uintptr_t);
}

static uintptr_t word_at(Scan *scan, uintptr_t address) {
    const uintptr_t *words = scan_window(scan, address);
    return words ? words[address % WINDOW_BYTES / sizeof *words] : 0;
}

/* Mapped data files and devices hold no pointers, and reading them could take pages or worse. A library that has only
 * just been loaded is not listed yet, and is known by its name. */
static bool may_have_pointers(const char *rest, const ListedLibrary *library) {
    const char *name = strrchr(rest, '/'), *suffix = name ? strstr(name, ".so") : NULL;
    if (strncmp(rest, " rw", 3) || !rest[3] || rest[4] != 'p') return false;
    return !name || (library && !strstr(rest, " /dev/")) || (suffix && strchr(". ", suffix[3]));
}

static void add_region(Scan *scan, const char *line) {
    char *rest;
    Region region = {.start = strtoul(line, &rest, 16), .kind = WRITABLE};
    if (*rest != '-') return;
    region.end = strtoul(rest + 1, &rest, 16);
    const ListedLibrary *library = listed_library_at(region.start);
    if (library && !strncmp(rest, " r--p", 5)) region.kind = CONSTANTS;
    else if (!may_have_pointers(rest, library)) return;
    else if (strstr(rest, " [heap]")) region.kind = MAIN_HEAP;
    region.library_end = library ? library->end : 0;
    Region *last = scan->regions.size ? ITEMS(scan->regions, Region) + COUNT(scan->regions, Region) - 1 : NULL;
    if (last) region.start = Py_MAX(region.start, last->end); /* the list may change while it is read */
    if (region.start >= region.end) return;
    if (last && last->end == region.start && last->kind == region.kind && !library) last->end = region.end;
    else if ((last = column_add(&scan->regions, sizeof region))) *last = region;
    else scan->has_given_up = true;
}

/* As in `open_high`: the program may count on getting the lowest descriptor that is free. */
static int open_maps(const char *path) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    int low = open(path, O_RDONLY | O_CLOEXEC);
    int high = low < 0 ? -1 : fcntl(low, F_DUPFD_CLOEXEC, (int)Py_MIN(limit.rlim_cur, 1024) / 16 * 15);
    if (high >= 0) close(low);
    return high >= 0 ? high : low;
}

/* The text passes through the window. With only a part of the list, the rest of memory would seem to have no pointers. */
void scan_list_regions(Scan *scan, const char *maps_path) {
    char *text = scan->window.data;
    int file = open_maps(maps_path);
    ssize_t count = -1;
    for (size_t size = 0; file >= 0 && !scan_is_over(scan) && (count = read(file, text + size, WINDOW_BYTES - size)) > 0;) {
        char *line = text, *last = text + size + count;
        for (char *end; (end = memchr(line, '\n', (size_t)(last - line))); line = end + 1) {
            *end = 0;
            add_region(scan, line);
        }
        memmove(text, line, size = (size_t)(last - line));
    }
    if (file >= 0) close(file);
    scan->has_given_up |= count || !scan->regions.size;
    scan->loaded = (Range){0};
}

/* The size of the chunk at this address, or 0 if there cannot be one. The last, `top`, counts as free. */
static size_t chunk_size(Scan *scan, uintptr_t chunk, uintptr_t end, bool *is_free) {
    size_t header = word_at(scan, chunk + 8), size = header & ~(size_t)FLAGS;
    if (header & IS_MAPPED || size % HEADER_BYTES || size < LEAST_CHUNK_BYTES || size > end - chunk) return 0;
    *is_free = chunk + size == end || !(word_at(scan, chunk + size + 8) & PREVIOUS_IN_USE);
    return *is_free && chunk + size < end && word_at(scan, chunk + size) != size ? 0 : size;
}

static bool starts_a_row(Scan *scan, uintptr_t chunk, uintptr_t end) {
    bool is_free;
    for (size_t count = 0, size; count < HEADERS_IN_A_ROW && chunk < end; count++, chunk += size)
        if (!(size = chunk_size(scan, chunk, end, &is_free))) return false;
    return true;
}

/* Other threads split and join chunks meanwhile, so a header may have gone by the time that it is read. */
static void walk_heap(Scan *scan, uintptr_t chunk, uintptr_t end, VisitChunk visit) {
    uintptr_t tensor_table = scan->weighing ? scan->weighing->tensor_fields.table : 0;
    for (bool is_in_step = false, is_free = false; chunk < end && !scan->has_given_up;) {
        bool is_tensor = tensor_table && word_at(scan, chunk + HEADER_BYTES) == tensor_table;
        size_t size = is_in_step || starts_a_row(scan, chunk, end) ? chunk_size(scan, chunk, end, &is_free) : 0;
        if ((is_in_step = size))
            visit(scan, (Chunk){.start = chunk + HEADER_BYTES, .size = size - HEADER_BYTES, .is_free = is_free,
                                .is_tensor = is_tensor, .has_tail = true});
        chunk += size ? size : HEADER_BYTES;
    }
}

/* The size of the arena's heap that starts here, or 0. A `heap_info` has its arena, the heap before it, its size, and
 * the size that is writable. An arena lies just after its first heap's `heap_info`. */
static size_t heap_size(Scan *scan, uintptr_t address, uintptr_t end) {
    if (address % HEAP_ALIGNMENT) return 0;
    uintptr_t arena = word_at(scan, address), size = word_at(scan, address + 16), writable = word_at(scan, address + 24);
    bool is_plausible = arena % HEAP_ALIGNMENT - 1 < 256 && size <= writable && writable <= HEAP_ALIGNMENT;
    return is_plausible && size % (size_t)getpagesize() == 0 ? Py_MIN(size, end - address) : 0;
}

/* The kernel joins neighbouring mappings, so any page may start a heap, or a block that has a mapping to itself. */
static void walk_mappings(Scan *scan, uintptr_t address, uintptr_t end, VisitChunk visit) {
    size_t page = (size_t)getpagesize();
    while (address < end && !scan->has_given_up) {
        size_t header = word_at(scan, address + 8), size = header - IS_MAPPED;
        if (size && size % page == 0 && size <= end - address && !word_at(scan, address))
            visit(scan, (Chunk){.start = address + HEADER_BYTES, .size = size - HEADER_BYTES});
        else if ((size = heap_size(scan, address, end))) walk_heap(scan, address + 2 * HEADER_BYTES, address + size, visit);
        address += size ? size : page;
    }
}

void scan_each_chunk(Scan *scan, VisitChunk visit) {
    for (size_t at = 0; at < COUNT(scan->regions, Region); at++) {
        const Region *region = &ITEMS(scan->regions, Region)[at];
        if (region->kind == MAIN_HEAP) walk_heap(scan, region->start, region->end, visit);
        if (region->kind == WRITABLE) walk_mappings(scan, region->start, region->end, visit);
    }
}
