/* Reads the loaded libraries' headers, and delays a fork while we hold the loader's list. */
#include "loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define MOST_LISTED 2048

static uint32_t forks_under_way, threads_in_loader;
static ListedLibrary listed[MOST_LISTED];
static size_t listed_count;
static uint64_t listed_unloads;

Library library_of(const struct dl_phdr_info *info) {
    uintptr_t page_mask = ~((uintptr_t)getpagesize() - 1);
    Library library = {.name = info->dlpi_name, .base = info->dlpi_addr, .start = ~0ul,
                       .headers = info->dlpi_phdr, .header_count = info->dlpi_phnum};
    for (int index = 0; index < info->dlpi_phnum; index++) {
        const ElfW(Phdr) *header = &info->dlpi_phdr[index];
        uintptr_t start = library.base + header->p_vaddr, end = start + header->p_memsz;
        if (header->p_type == PT_DYNAMIC) library.dynamic = (const ElfW(Dyn) *)start;
        if (header->p_type == PT_GNU_EH_FRAME) library.eh_frame_header = start;
        if (header->p_type == PT_LOAD && start < library.start) library.start = start;
        if (header->p_type == PT_LOAD && end > library.end) library.end = end;
        if (header->p_type == PT_GNU_RELRO) { /* the loader rounds both ends down */
            library.read_only_start = start & page_mask;
            library.read_only_end = end & page_mask;
        }
    }
    return library;
}

bool contains(const Library *library, const void *address) {
    return (uintptr_t)address >= library->start && (uintptr_t)address < library->end;
}

static const char *file_name(const Library *library) {
    const char *slash = strrchr(library->name, '/');
    return slash ? slash + 1 : library->name;
}

bool is_named(const Library *library, const char *prefix) { return !strncmp(file_name(library), prefix, strlen(prefix)); }

/* An entry of the dynamic section, or 0. */
uintptr_t dynamic_value(const Library *library, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *entry = library->dynamic; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

/* An address from the dynamic section. The loader relocates it in place unless the section is read-only. Its size does
 * not tell which, as a vDSO may be linked high, so take the reading that lies in the library. */
const void *dynamic_address(const Library *library, ElfW(Sxword) tag) {
    uintptr_t value = dynamic_value(library, tag);
    if (!value || contains(library, (void *)value)) return (void *)value;
    return contains(library, (void *)(library->base + value)) ? (void *)(library->base + value) : NULL;
}

/* Looks a symbol up in the library's own table. dlsym would take the loader's two locks in the wrong order. */
void *definition_in(const Library *library, const char *name) {
    const ElfW(Sym) *symbols = dynamic_address(library, DT_SYMTAB);
    const char *names = dynamic_address(library, DT_STRTAB);
    const uint32_t *table = dynamic_address(library, DT_GNU_HASH), *old = dynamic_address(library, DT_HASH);
    if (!symbols || !names) return NULL;
    uint32_t index = 1, hash = 5381;
    const uint32_t *chains = NULL;
    if (table && table[0]) { /* buckets, first symbol, filter words, shift; then the filter, buckets and chains */
        const uint32_t *buckets = table + 4 + 2 * table[2];
        for (const char *letter = name; *letter; letter++) hash = hash * 33 + (uint8_t)*letter;
        chains = buckets + table[0];
        index = buckets[hash % table[0]];
    }
    for (; index && (chains || (old && index < old[1])); index++) {
        if (symbols[index].st_shndx != SHN_UNDEF && !strcmp(names + symbols[index].st_name, name))
            return (void *)(library->base + symbols[index].st_value);
        if (chains && chains[index - table[1]] & 1) break;
    }
    return NULL;
}

/* Stores a library at its position in the loader's list. The caller stores all later ones next. */
void list_library(size_t position, const Library *library, uint64_t unloads) {
    if (position >= MOST_LISTED) return;
    ListedLibrary entry = {library->start, library->end, library->eh_frame_header, ""};
    snprintf(entry.name, sizeof entry.name, "%s", *library->name ? file_name(library) : program_invocation_short_name);
    if (memcmp(&listed[position], &entry, sizeof entry)) listed[position] = entry;
    if (position >= listed_count) STORE_IN_ORDER(listed_count, position + 1);
    STORE(listed_unloads, unloads);
}

/* Stale entries may remain past the end of the loader's list, so the first match is the right one. */
const ListedLibrary *listed_library_at(uintptr_t address) {
    for (const ListedLibrary *each = listed, *end = listed + LOAD_IN_ORDER(listed_count); each < end; each++)
        if (address >= each->start && address < each->end) return each;
    return NULL;
}

uint64_t loader_unloads(void) { return LOAD(listed_unloads); }

typedef struct {
    Dl_info found;
    Symbol *symbol;
} SymbolSearch;

static int copy_names(struct dl_phdr_info *info, size_t size, void *argument) {
    SymbolSearch *search = argument;
    Symbol *symbol = search->symbol;
    Library library = library_of(info);
    if (library.start / (uintptr_t)getpagesize() * (uintptr_t)getpagesize() != (uintptr_t)search->found.dli_fbase) return 0;
    symbol->base = (uintptr_t)search->found.dli_fbase;
    snprintf(symbol->path, sizeof symbol->path, "%s", *library.name ? library.name : program_invocation_name);
    const char *names = dynamic_address(&library, DT_STRTAB), *name = search->found.dli_sname;
    if (names && (uintptr_t)name - (uintptr_t)names < dynamic_value(&library, DT_STRSZ))
        snprintf(symbol->function, sizeof symbol->function, "%s", name);
    return 1;
}

/* Copies the names under the loader's lock, since another thread may unload their library at any moment. */
void symbol_at(const void *address, Symbol *symbol) {
    SymbolSearch search = {.symbol = symbol};
    symbol->base = *symbol->path = *symbol->function = 0;
    if (!dladdr(address, &search.found)) return;
    loader_enter();
    dl_iterate_phdr(copy_names, &search);
    loader_leave();
}

/* glibc does not reset the list's lock in a forked child, whose first import would then hang. So we stay out of the
 * loader during a fork, and a fork first waits for our thread to leave it. */
void loader_enter(void) {
    for (;;) {
        FETCH_ADD(threads_in_loader, 1);
        if (!is_forking()) return;
        loader_leave();
        usleep(500);
    }
}

void loader_leave(void) { FETCH_ADD(threads_in_loader, -1); }
bool is_forking(void) { return LOAD_IN_ORDER(forks_under_way); }

/* The wait has a time limit, because our thread may be waiting for a lock that the forking thread holds. */
static void before_fork(void) {
    FETCH_ADD(forks_under_way, 1);
    wait_until_zero(&threads_in_loader);
}

static void in_parent(void) { FETCH_ADD(forks_under_way, -1); }
static void in_child(void) { forks_under_way = threads_in_loader = 0; }

void loader_init(void) { pthread_atfork(before_fork, in_parent, in_child); }
