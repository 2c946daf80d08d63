/* What is known of the loaded libraries. */
#ifndef LEAKWATCH_LOADER_H
#define LEAKWATCH_LOADER_H

#include "sampler.h"

#include <link.h>

#pragma GCC visibility push(hidden)

/* Valid within a callback of dl_iterate_phdr, during which the loader unmaps nothing. */
typedef struct {
    const char *name;
    uintptr_t base, start, end, read_only_start, read_only_end, eh_frame_header;
    const ElfW(Dyn) *dynamic;
    const ElfW(Phdr) *headers;
    int header_count;
} Library;

Library library_of(const struct dl_phdr_info *info);
bool contains(const Library *library, const void *address);
bool is_named(const Library *library, const char *prefix);
uintptr_t dynamic_value(const Library *library, ElfW(Sxword) tag);
const void *dynamic_address(const Library *library, ElfW(Sxword) tag);
void *definition_in(const Library *library, const char *name);

void hooks_note_runtimes_import(const void *hook, const Library *runtime);

/* Call these around every dl_iterate_phdr or dlopen, without the GIL. */
void loader_enter(void);
void loader_leave(void);
bool is_forking(void);
void loader_init(void);

/* Our own list of libraries, for hooks, which cannot ask the loader. It may be stale or half written. */
typedef struct {
    uintptr_t start, end, eh_frame_header;
    char name[104]; /* without its folder */
} ListedLibrary;

void list_library(size_t position, const Library *library, uint64_t unloads);
const ListedLibrary *listed_library_at(uintptr_t address);
uint64_t loader_unloads(void); /* how many libraries had been unloaded when that list was made */

typedef struct {
    uintptr_t base; /* 0 if the address is in no library */
    char path[4096], function[16384];
} Symbol;

void symbol_at(const void *address, Symbol *symbol);

#pragma GCC visibility pop
#endif
