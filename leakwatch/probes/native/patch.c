/* Points the loaded libraries' import tables at the hooks, and back. Call without the GIL:
 * this waits for the loader, and a library's constructor may be waiting for the GIL. */
#include "sampler.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define WANTED_BITS 12

#ifdef __aarch64__
#define IS_IMPORT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#define IS_IMPORT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#endif

typedef struct {
    char *name;
    void *handle; /* held while we work, so that the library cannot be unloaded */
    uintptr_t base, start, end, read_only_start, read_only_end;
    const ElfW(Dyn) *dynamic;
} Library;

typedef struct {
    Library *items;
    size_t count, capacity;
    unsigned long long loads;
} Libraries;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static unsigned long long loads_when_patched;
static bool locked_for_fork;

static int add_library(struct dl_phdr_info *info, size_t size, void *argument) {
    Libraries *all = argument;
    all->loads = info->dlpi_adds;
    if (all->count == all->capacity) {
        Library *larger = realloc(all->items, (all->capacity + 256) * sizeof *larger);
        if (!larger) return 1;
        all->items = larger;
        all->capacity += 256;
    }
    uintptr_t page_mask = ~((uintptr_t)getpagesize() - 1);
    Library library = {.name = strdup(info->dlpi_name), .base = info->dlpi_addr, .start = ~0ul};
    for (int index = 0; index < info->dlpi_phnum; index++) {
        const ElfW(Phdr) *header = &info->dlpi_phdr[index];
        uintptr_t start = library.base + header->p_vaddr, end = start + header->p_memsz;
        if (header->p_type == PT_DYNAMIC) library.dynamic = (const ElfW(Dyn) *)start;
        if (header->p_type == PT_LOAD && start < library.start) library.start = start;
        if (header->p_type == PT_LOAD && end > library.end) library.end = end;
        if (header->p_type == PT_GNU_RELRO) { /* the loader rounds both ends down */
            library.read_only_start = start & page_mask;
            library.read_only_end = end & page_mask;
        }
    }
    if (library.name) all->items[all->count++] = library;
    return 0;
}

/* A library is listed before it is relocated; dlopen returns once that is done. */
static void hold(Library *library) {
    struct link_map *map;
    library->handle = dlopen(*library->name ? library->name : NULL, RTLD_LAZY | RTLD_NOLOAD);
    if (!library->handle) return;
    if (dlinfo(library->handle, RTLD_DI_LINKMAP, &map) || map->l_addr != library->base ||
        map->l_ld != library->dynamic) { /* unloaded since it was listed, and loaded again */
        dlclose(library->handle);
        library->handle = NULL;
    }
}

static bool contains(const Library *library, const void *address) {
    return (uintptr_t)address >= library->start && (uintptr_t)address < library->end;
}

static bool is_named(const Library *library, const char *prefix) {
    const char *slash = strrchr(library->name, '/');
    return !strncmp(slash ? slash + 1 : library->name, prefix, strlen(prefix));
}

static bool is_runtime(const Library *library) {
    return is_named(library, "libc.so") || is_named(library, "libstdc++.so") ||
           is_named(library, "libpthread.so") || is_named(library, "librt.so");
}

/* The first definition in load order is what an import binds to, a preloaded allocator included.
 * RTLD_DEFAULT would not do: it gives a non-PIE executable's own stub, which we patch. */
static void find_real_functions(const Libraries *all) {
    for (size_t at = 1; at < all->count; at++) {
        const Library *library = &all->items[at];
        bool past_preloads = *redirects[0].real && !contains(library, *redirects[0].real);
        if (!library->handle || (past_preloads && !is_runtime(library))) continue;
        for (size_t index = 0; index < redirect_count; index++) {
            if (*redirects[index].real) continue;
            void *address = dlsym(library->handle, redirects[index].name);
            if (!contains(library, address)) continue;
            *redirects[index].real = address;
            /* Code that we call must outlive its users. */
            dlopen(library->name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
        }
    }
}

static bool must_stay_unpatched(const Library *library) {
    return library->base == getauxval(AT_BASE) || contains(library, (void *)patch_libraries) ||
           is_named(library, "libgcc_s") || /* the unwinder allocates while holding its lock */
           (contains(library, *redirects[0].real) && !is_runtime(library));
}

typedef struct {
    const ElfW(Sym) *symbols;
    const char *names;
    bool install, is_lazy;
    uintptr_t open_page;
    const uint8_t *wanted; /* a filter of the values to replace: most slots hold none of them */
} Pass;

static size_t wanted_cell(const void *value) { return spread((uintptr_t)value) >> (64 - WANTED_BITS); }

static void close_page(const Library *library, Pass *pass) {
    if (pass->open_page >= library->read_only_start && pass->open_page < library->read_only_end)
        mprotect((void *)pass->open_page, (size_t)getpagesize(), PROT_READ);
    pass->open_page = 0;
}

static void write_slot(const Library *library, Pass *pass, void **slot, void *value) {
    size_t page_size = (size_t)getpagesize();
    uintptr_t page = (uintptr_t)slot & ~(page_size - 1);
    if (page != pass->open_page) {
        close_page(library, pass);
        /* Also where it should be writable already: another tool may have protected it. */
        if (mprotect((void *)page, page_size, PROT_READ | PROT_WRITE)) return;
        pass->open_page = page;
    }
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
}

/* Whether an import that is not bound yet would bind to the function that the hook calls. */
static bool would_bind_to_real(const Libraries *all, const Library *library, const Redirect *to) {
    void *local = dlsym(library->handle, to->name);
    for (size_t at = 0; at < all->count; at++)
        if (contains(&all->items[at], local) && is_runtime(&all->items[at])) return true;
    return local == *to->real || !*library->name;
}

static void patch_table(const Libraries *all, const Library *library, Pass *pass,
                        const ElfW(Rela) *entries, size_t count) {
    for (const ElfW(Rela) *entry = entries; count--; entry++) {
        if (!IS_IMPORT(ELF64_R_TYPE(entry->r_info))) continue;
        void **slot = (void **)(library->base + entry->r_offset), *value = LOAD(*slot);
        const char *unbound = NULL;
        if (pass->install && pass->is_lazy && contains(library, value)) {
            const ElfW(Sym) *symbol = &pass->symbols[ELF64_R_SYM(entry->r_info)];
            if (symbol->st_shndx == SHN_UNDEF || is_runtime(library))
                unbound = pass->names + symbol->st_name;
        }
        if (!unbound && !pass->wanted[wanted_cell(value)]) continue;
        for (const Redirect *to = redirects; to < redirects + redirect_count; to++) {
            if (!*to->real) continue;
            /* Only a slot that leads to the real function is taken; any other keeps its own. */
            if (value == (pass->install ? *to->real : to->hook) ||
                (unbound && !strcmp(unbound, to->name) && would_bind_to_real(all, library, to))) {
                write_slot(library, pass, slot, pass->install ? to->hook : *to->real);
                break;
            }
        }
    }
}

static void patch_library(const Libraries *all, const Library *library, Pass pass) {
    const ElfW(Rela) *data = NULL, *calls = NULL;
    size_t data_count = 0, call_count = 0, relative_count = 0;
    for (const ElfW(Dyn) *entry = library->dynamic; entry->d_tag != DT_NULL; entry++) {
        uintptr_t value = entry->d_un.d_val;
        /* The loader relocates these in place, unless the section is read-only. */
        void *address = (void *)(value < library->base ? library->base + value : value);
        switch (entry->d_tag) {
            case DT_SYMTAB: pass.symbols = address; break;
            case DT_STRTAB: pass.names = address; break;
            /* The loader puts its resolver in the third entry only if it binds lazily. */
            case DT_PLTGOT: pass.is_lazy = ((void **)address)[2]; break;
            case DT_RELA: data = address; break;
            case DT_JMPREL: calls = address; break;
            case DT_RELASZ: data_count = value / sizeof *data; break;
            case DT_PLTRELSZ: call_count = value / sizeof *calls; break;
            case DT_RELACOUNT: relative_count = value; break;
        }
    }
    if (data) patch_table(all, library, &pass, data + relative_count, data_count - relative_count);
    if (calls) patch_table(all, library, &pass, calls, call_count);
    close_page(library, &pass);
}

void patch_libraries(bool install) {
    Libraries all = {0};
    pthread_mutex_lock(&mutex);
    dl_iterate_phdr(add_library, &all);
    for (size_t at = 0; at < all.count; at++) hold(&all.items[at]);
    find_real_functions(&all);
    uint8_t wanted[1 << WANTED_BITS] = {0};
    for (const Redirect *to = redirects; to < redirects + redirect_count; to++)
        wanted[wanted_cell(install ? *to->real : to->hook)] = 1;
    for (size_t at = 0; at < all.count; at++) {
        const Library *library = &all.items[at];
        if (library->handle && library->dynamic && !must_stay_unpatched(library))
            patch_library(&all, library, (Pass){.install = install, .wanted = wanted});
    }
    for (size_t at = 0; at < all.count; at++) {
        if (all.items[at].handle) dlclose(all.items[at].handle);
        free(all.items[at].name);
    }
    free(all.items);
    dlerror(); /* a failed look-up of ours is not the next caller's error */
    loads_when_patched = all.loads;
    pthread_mutex_unlock(&mutex);
}

static int read_loads(struct dl_phdr_info *info, size_t size, void *loads) {
    *(unsigned long long *)loads = info->dlpi_adds;
    return 1;
}

/* New libraries are noticed by polling: a hook on dlopen would break its caller's RUNPATH. */
bool patch_is_stale(void) {
    unsigned long long loads = 0;
    pthread_mutex_lock(&mutex);
    dl_iterate_phdr(read_loads, &loads);
    bool stale = loads != loads_when_patched;
    pthread_mutex_unlock(&mutex);
    return stale;
}

/* A child must not inherit the loader's locks from us. The wait is limited because the forking
 * thread may itself hold what we are waiting for. */
static void before_fork(void) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += 2;
    locked_for_fork = !pthread_mutex_timedlock(&mutex, &limit);
}

static void in_parent(void) {
    if (locked_for_fork) pthread_mutex_unlock(&mutex);
}

static void in_child(void) { pthread_mutex_init(&mutex, NULL); }

/* After table_init: the later handler runs first, and patching may need the table's lock. */
void patch_init(void) { pthread_atfork(before_fork, in_parent, in_child); }
