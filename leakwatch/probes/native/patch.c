/* Points the loaded libraries' import tables at the hooks, and back. Call it without the GIL: it waits for the loader,
 * and a library's constructor may be waiting for the GIL. Nothing here may call malloc under the loader's locks, since
 * a profiler that hooks malloc, as memray does, takes its own lock before the loader's. */
#include "loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"

#define WANTED_BITS 12
#define MOST_HOOKED 8192

#ifdef __aarch64__
#define IS_IMPORT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#define IS_VARIABLE(type) ((type) == R_AARCH64_ABS64)
#else
#define IS_IMPORT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#define IS_VARIABLE(type) ((type) == R_X86_64_64)
#endif

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool for_trace, for_coarse_table;
static struct {
    unsigned long long loads, unloads;
    size_t libraries;
} patched;
static unsigned long long searched_loads; /* when the real functions were last looked for */

/* Each slot that has had a hook since the last time that all were removed, for `patch_undo_in_child`. */
static struct {
    void **slot;
    const Redirect *to;
    int protection; /* of its page, or 0 if that is writable */
} hooked[MOST_HOOKED];
static size_t hooked_count;

static bool is_runtime(const Library *library) {
    return is_named(library, "libc.so") || is_named(library, "libstdc++.so") ||
           is_named(library, "libpthread.so") || is_named(library, "librt.so");
}

#define MOST_PROVIDERS 64

typedef struct {
    Library items[MOST_PROVIDERS];
    uint64_t offers[MOST_PROVIDERS]; /* a bit for each missing function that it defines: a failed dlsym allocates */
    size_t count;
    bool has_seen_runtime;
} Providers;

/* Collects the C and C++ runtime's libraries, and those loaded before libc, which include any preloaded ones. */
static int add_provider(struct dl_phdr_info *info, size_t size, void *argument) {
    static char names[MOST_PROVIDERS][PATH_MAX];
    Providers *providers = argument;
    Library library = library_of(info);
    searched_loads = info->dlpi_adds;
    if (*library.name && (is_runtime(&library) || !providers->has_seen_runtime)) {
        snprintf(names[providers->count], PATH_MAX, "%s", library.name);
        library.name = names[providers->count];
        for (size_t at = 0; at < redirect_count; at++)
            if (!*redirects[at].real && definition_in(&library, redirects[at].name))
                providers->offers[providers->count] |= 1ull << at;
        providers->items[providers->count++] = library;
    }
    providers->has_seen_runtime |= is_named(&library, "libc.so");
    return providers->count == MOST_PROVIDERS;
}

/* Finds each function's first definition in load order, which is what an import binds to, even in a preloaded
 * allocator. RTLD_DEFAULT would give a non-PIE executable's own stub, which we patch. Returns true if it found any
 * function that was missing. */
static bool find_real_functions(void) {
    bool has_found = false;
    Providers providers = {0};
    loader_enter();
    dl_iterate_phdr(add_provider, &providers);
    for (size_t index = 0; index < providers.count; index++) {
        const Library *library = &providers.items[index];
        bool past_preloads = *redirects[0].real && !contains(library, *redirects[0].real);
        /* The handle is never closed, since the hooks call into this library for good. */
        void *handle = !providers.offers[index] || (past_preloads && !is_runtime(library))
                           ? NULL
                           : dlopen(library->name, RTLD_LAZY | RTLD_NOLOAD);
        for (const Redirect *to = redirects; handle && to < redirects + redirect_count; to++) {
            bool is_offered = providers.offers[index] >> (to - redirects) & 1;
            void *address = is_offered && !*to->real ? dlsym(handle, to->name) : NULL;
            if (!contains(library, address)) continue;
            *to->real = address;
            has_found = true;
        }
    }
    dlerror(); /* clears our failed look-ups, so that the program does not see them */
    loader_leave();
    return has_found;
}

static bool must_stay_unpatched(const Library *library) {
    return library->base == getauxval(AT_BASE) || contains(library, (void *)patch_for) ||
           (contains(library, *redirects[0].real) && !is_runtime(library));
}

typedef struct {
    const Redirect *end; /* redirects before this are installed, and the rest removed */
    bool is_lazy;
    const ElfW(Sym) *symbols;
    const char *names;
    uintptr_t open_page;
    uint8_t wanted[1 << WANTED_BITS]; /* a filter of the values to replace: most slots hold none */
    enum { UNKNOWN, ONE_DEFINITION, SEVERAL_DEFINITIONS } definitions[MOST_REDIRECTS];
    unsigned long long loads, unloads; /* the loader's counts when every library was last fully loaded */
    size_t left, done;                 /* how many libraries are still to come, and are done */
} Pass;

static size_t wanted_cell(const void *value) { return spread((uintptr_t)value) >> (64 - WANTED_BITS); }

/* A page's protection. Some linkers put the import table in a segment that also holds code. */
static int protection_of(const Library *library, uintptr_t page) {
    for (const ElfW(Phdr) *each = library->headers; each < library->headers + library->header_count; each++) {
        uintptr_t start = library->base + each->p_vaddr;
        if (each->p_type == PT_LOAD && each->p_flags & PF_X && page < start + each->p_memsz &&
            page + (uintptr_t)getpagesize() > start)
            return PROT_READ | PROT_EXEC;
    }
    return PROT_READ;
}

static void close_page(const Library *library, Pass *pass) {
    if (pass->open_page >= library->read_only_start && pass->open_page < library->read_only_end)
        mprotect((void *)pass->open_page, (size_t)getpagesize(), protection_of(library, pass->open_page));
    pass->open_page = 0;
}

static bool open_page_of(const Library *library, Pass *pass, void **slot) {
    size_t page_size = (size_t)getpagesize();
    uintptr_t page = (uintptr_t)slot & ~(page_size - 1);
    if (page != pass->open_page) {
        close_page(library, pass);
        /* Do this even if the page should be writable already: another tool may have protected it. */
        if (mprotect((void *)page, page_size, protection_of(library, page) | PROT_WRITE)) return false;
        pass->open_page = page;
    }
    return true;
}

static void note_hook(const Library *library, void **slot, const Redirect *to) {
    uintptr_t page = (uintptr_t)slot & -(uintptr_t)getpagesize();
    size_t at = 0;
    while (at < hooked_count && hooked[at].slot != slot) at++;
    if (at == MOST_HOOKED) return;
    hooked[at].slot = slot;
    hooked[at].to = to;
    hooked[at].protection = page >= library->read_only_start && page < library->read_only_end ? protection_of(library, page) : 0;
    if (at == hooked_count) STORE_IN_ORDER(hooked_count, at + 1);
}

static void write_slot(const Library *library, Pass *pass, void **slot, void *value) {
    if (open_page_of(library, pass, slot)) __atomic_store_n(slot, value, __ATOMIC_RELEASE);
}

/* A library may call its allocator through a variable, as libxml2 does. The program may set that at any moment. */
static void patch_variable(const Library *library, Pass *pass, void **slot) {
    if ((uintptr_t)slot % sizeof *slot || !pass->wanted[wanted_cell(LOAD(*slot))]) return;
    if (protection_of(library, (uintptr_t)slot & -(uintptr_t)getpagesize()) & PROT_EXEC) return;
    for (const Redirect *to = redirects; to < redirects + redirect_count; to++) {
        void *old = to < pass->end ? *to->real : to->hook, *new = to < pass->end ? to->hook : *to->real;
        if (!*to->real || LOAD(*slot) != old || !open_page_of(library, pass, slot)) continue;
        if (to < pass->end) note_hook(library, slot, to);
        __atomic_compare_exchange_n(slot, &old, new, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    }
}

static int has_rival_definition(struct dl_phdr_info *info, size_t size, void *argument) {
    const Redirect *to = argument;
    Library library = library_of(info);
    return !is_runtime(&library) && !contains(&library, *to->real) && definition_in(&library, to->name);
}

/* Whether an import that is not bound yet would bind to the function that the hook calls. */
static bool would_bind_to_real(const Library *library, Pass *pass, const Redirect *to) {
    if (!*library->name) return true; /* the program itself sees only the first definition */
    if (pass->definitions[to - redirects] == UNKNOWN)
        pass->definitions[to - redirects] =
            dl_iterate_phdr(has_rival_definition, (void *)to) ? SEVERAL_DEFINITIONS : ONE_DEFINITION;
    return pass->definitions[to - redirects] == ONE_DEFINITION;
}

static void patch_table(const Library *library, Pass *pass, const ElfW(Rela) *entries, size_t count) {
    for (const ElfW(Rela) *entry = entries; count--; entry++) {
        void **slot = (void **)(library->base + entry->r_offset);
        if (IS_VARIABLE(ELF64_R_TYPE(entry->r_info))) patch_variable(library, pass, slot);
        if (!IS_IMPORT(ELF64_R_TYPE(entry->r_info))) continue;
        void *value = LOAD(*slot);
        const char *unbound = NULL;
        if (pass->end > redirects && pass->is_lazy && contains(library, value)) {
            const ElfW(Sym) *symbol = &pass->symbols[ELF64_R_SYM(entry->r_info)];
            if (symbol->st_shndx == SHN_UNDEF || is_runtime(library))
                unbound = pass->names + symbol->st_name;
        }
        if (!unbound && !pass->wanted[wanted_cell(value)]) continue;
        for (const Redirect *to = redirects; to < redirects + redirect_count; to++) {
            if (!*to->real) continue;
            /* Replace only a slot that leads to the real function, so that another tool's hook stays. */
            bool install = to < pass->end;
            if (value == (install ? *to->real : to->hook) ||
                (install && unbound && !strcmp(unbound, to->name) && would_bind_to_real(library, pass, to))) {
                if (install) note_hook(library, slot, to);
                write_slot(library, pass, slot, install ? to->hook : *to->real);
                if (install && is_named(library, "libstdc++.so")) hooks_note_runtimes_import(to->hook, library);
                break;
            }
        }
    }
}

static int find_definition(struct dl_phdr_info *info, size_t size, void *argument) {
    const Redirect *to = argument;
    Library library = library_of(info);
    return !!(*to->real = definition_in(&library, to->name));
}

/* Patches by name an import that only one library has. Another tool's hook in the slot is left alone. */
static void patch_by_name(const Library *library, Pass *pass, LibraryRedirect *redirect, const ElfW(Rela) *entries, size_t count) {
    const Redirect *to = &redirect->to;
    for (const ElfW(Rela) *entry = entries; count--; entry++) {
        if (!IS_IMPORT(ELF64_R_TYPE(entry->r_info)) || strcmp(pass->names + pass->symbols[ELF64_R_SYM(entry->r_info)].st_name, to->name))
            continue;
        void **slot = (void **)(library->base + entry->r_offset), *value = LOAD(*slot);
        if (!patch_serves_devices()) {
            if (value == to->hook) write_slot(library, pass, slot, *to->real);
        } else if ((*to->real || dl_iterate_phdr(find_definition, (void *)to)) && (value == *to->real || contains(library, value))) {
            note_hook(library, slot, to);
            write_slot(library, pass, slot, to->hook);
        }
        STORE(redirect->is_in, LOAD(*slot) == to->hook);
    }
}

static void patch_library(const Library *library, Pass *pass) {
    const ElfW(Rela) *data = dynamic_address(library, DT_RELA), *calls = dynamic_address(library, DT_JMPREL);
    void *const *table = dynamic_address(library, DT_PLTGOT);
    size_t relative = dynamic_value(library, DT_RELACOUNT);
    pass->symbols = dynamic_address(library, DT_SYMTAB);
    pass->names = dynamic_address(library, DT_STRTAB);
    pass->is_lazy = table && table[2]; /* the loader puts its resolver there only if it binds lazily */
    if (data) patch_table(library, pass, data + relative, dynamic_value(library, DT_RELASZ) / sizeof *data - relative);
    if (calls) patch_table(library, pass, calls, dynamic_value(library, DT_PLTRELSZ) / sizeof *calls);
    for (LibraryRedirect *each = device_redirects; calls && each->library; each++)
        if (is_named(library, each->library))
            patch_by_name(library, pass, each, calls, dynamic_value(library, DT_PLTRELSZ) / sizeof *calls);
    close_page(library, pass);
}

static int count_library(struct dl_phdr_info *info, size_t size, void *count) {
    ++*(size_t *)count;
    return 0;
}

/* The loader lists a library before relocating it. New ones come last, and are left for the next pass. */
static int patch_if_complete(struct dl_phdr_info *info, size_t size, void *argument) {
    Pass *pass = argument;
    if (!pass->left) dl_iterate_phdr(count_library, &pass->left);
    if (pass->left-- <= info->dlpi_adds - pass->loads) return 1;
    Library library = library_of(info);
    bool is_new = ++pass->done > patched.libraries || info->dlpi_subs != patched.unloads;
    if (is_new) list_library(pass->done - 1, &library, info->dlpi_subs);
    if (is_new && !must_stay_unpatched(&library)) patch_library(&library, pass);
    return 0;
}

static int read_loads(struct dl_phdr_info *info, size_t size, void *argument) {
    Pass *pass = argument;
    pass->loads = info->dlpi_adds;
    pass->unloads = info->dlpi_subs;
    return 1;
}

/* This calls dlopen on no library. If the program closed one meanwhile, our handle would keep it loaded, and the
 * program's next dlopen would get the old code. */
static void patch_libraries(void) {
    Pass pass = {.end = redirects + (for_trace ? redirect_count : for_coarse_table ? coarse_redirect_count : 0)};
    loader_enter();
    dl_iterate_phdr(read_loads, &pass);
    loader_leave();
    if (patched.libraries && pass.loads == patched.loads) return;
    dladdr((void *)patch_libraries, &(Dl_info){0}); /* waits for any `dlopen` that is under way */
    for (const Redirect *to = redirects; to < redirects + redirect_count; to++)
        pass.wanted[wanted_cell(to < pass.end ? *to->real : to->hook)] = 1;
    loader_enter();
    dl_iterate_phdr(patch_if_complete, &pass);
    loader_leave();
    patched.loads = pass.loads;
    patched.unloads = pass.unloads;
    patched.libraries = pass.done;
}

void patch_for(const Table *table, bool is_wanted) {
    pthread_mutex_lock(&mutex);
    *(table == &trace ? &for_trace : &for_coarse_table) = is_wanted;
    find_real_functions();
    patched.libraries = 0;
    patch_libraries();
    if (!for_trace && !for_coarse_table) hooked_count = 0;
    pthread_mutex_unlock(&mutex);
}

/* Removes every hook in a child that has just been forked. It stays out of the loader, whose lock a thread of the
 * parent's may have held. A slot's library may have been unloaded, so the kernel reads it first. */
void patch_undo_in_child(void) {
    size_t page_size = (size_t)getpagesize();
    pid_t pid = getpid();
    for_trace = for_coarse_table = false;
    patched.libraries = 0;
    for (LibraryRedirect *each = device_redirects; each->library; each++) each->is_in = false;
    for (; hooked_count; hooked_count--) {
        void **slot = hooked[hooked_count - 1].slot, *page = (void *)((uintptr_t)slot & -page_size), *value;
        const Redirect *to = hooked[hooked_count - 1].to;
        int protection = hooked[hooked_count - 1].protection;
        if (!copy_own_memory(pid, &value, (uintptr_t)slot, sizeof value) || value != to->hook) continue;
        if (protection && mprotect(page, page_size, protection | PROT_WRITE)) continue;
        /* This fails, where a store would crash, if another tool has protected the page. */
        syscall(SYS_process_vm_writev, (long)pid, &(struct iovec){to->real, sizeof value}, 1L, &(struct iovec){slot, sizeof value}, 1L, 0L);
        if (protection) mprotect(page, page_size, protection);
    }
}

/* New libraries are found by polling, since a hook on dlopen would break its caller's RUNPATH. A new one may be the C++
 * runtime, and looking up its functions allocates. */
void patch_new_libraries(bool may_allocate) {
    pthread_mutex_lock(&mutex);
    if (may_allocate && find_real_functions()) patched.libraries = 0;
    patch_libraries();
    pthread_mutex_unlock(&mutex);
}

bool patch_serves_coarse_table(void) { return for_coarse_table; }
bool patch_serves_devices(void) { return for_coarse_table || for_trace; }

bool patch_has_unsearched_libraries(void) { return patch_serves_devices() && LOAD(searched_loads) < LOAD(patched.loads); }

/* If a thread of the parent's held the lock, it may have been halfway, so patch everything again. */
static void in_child(void) {
    if (pthread_mutex_trylock(&mutex)) patched.libraries = 0;
    pthread_mutex_init(&mutex, NULL);
}

void patch_init(void) { pthread_atfork(NULL, NULL, in_child); }
