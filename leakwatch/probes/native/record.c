/* Writes a flight record without the GIL, malloc or any lock, so that a hook can. probes/recorder.py reads it. */
#include "recorder.h"

#include "kernel.h"
#include "loader.h"
#include "threads.h"

/* A site with less than this share of the table's bytes is left out, which also bounds their number. */
#define LEAST_SHARE 0.001
/* Smaller blocks are unlikely to have unwritten pages, and are assumed to be resident. */
#define LEAST_CHECKED_BYTES (128 * 1024)
#define PAGES_AT_ONCE 1024

Sizes read_sizes(void) {
    char text[128] = "";
    size_t page = (size_t)getpagesize(), size = 0, resident = 0, shared = 0;
    if (read_file("/proc/self/statm", text, sizeof text - 1) > 0) sscanf(text, "%zu %zu %zu", &size, &resident, &shared);
    return (Sizes){size * page, resident * page, (resident - shared) * page};
}

/* The share of a block that is resident. The block must be at least one page long. */
double resident_share(uintptr_t address, size_t size) {
    unsigned char flags[PAGES_AT_ONCE];
    size_t page = (size_t)getpagesize(), pages = size / page, resident = 0;
    for (size_t done = 0; done < pages; done += PAGES_AT_ONCE) {
        size_t count = Py_MIN(pages - done, PAGES_AT_ONCE);
        if (mincore((void *)((address / page + done) * page), count * page, flags)) return 0; /* freed */
        for (size_t at = 0; at < count; at++) resident += flags[at] & 1;
    }
    return (double)resident / (double)pages;
}

static void put_character(Draft *draft, char character) {
    char *place = column_add(&draft->text, 1);
    if (place) *place = character;
    else draft->has_failed = true;
}

/* Use no floating point here, since its format depends on the program's locale. */
__attribute__((format(printf, 2, 3))) static void put(Draft *draft, const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (const char *each = text; *each; each++) put_character(draft, *each);
}

static void put_text(Draft *draft, Text text) {
    put_character(draft, '"');
    for (int32_t at = 0; at < text.length; at++) {
        Py_UCS4 code = PyUnicode_READ(text.kind, text.data, at);
        if (code > 0xFFFF) put(draft, "\\u%04x\\u%04x", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
        else if (code < ' ' || code > '~' || code == '"' || code == '\\') put(draft, "\\u%04x", code);
        else put_character(draft, (char)code);
    }
    put_character(draft, '"');
}

static long long milliseconds(double seconds) { return (long long)(1000 * seconds); }

/* Writes a site's frames or, for a thread that has none, the library that allocated. */
static void put_origin(Draft *draft, const Sites *sites, uint32_t index) {
    const Site *site = site_at(sites, index);
    put(draft, "\"stack\":[");
    for (int at = 0; at < site->depth; at++) {
        uint32_t frame = site_frames(sites, site)[at];
        draft->is_frame_used[frame / 8] |= (uint8_t)(1 << frame % 8);
        put(draft, at ? ",%u" : "%u", frame);
    }
    const ListedLibrary *library = site->depth ? NULL : listed_library_at((uintptr_t)site->caller);
    put(draft, "],\"binary\":");
    put_text(draft, library ? (Text){library->name, (int32_t)strnlen(library->name, sizeof library->name), 1} : (Text){"", 0, 1});
}

static void put_name(Draft *draft) {
    char name[32];
    long count = read_file("/proc/self/comm", name, sizeof name); /* it ends with a line break */
    put(draft, "\"name\":");
    put_text(draft, (Text){name, (int32_t)Py_MAX(count - 1, 0), 1});
    put(draft, ",");
}

static void put_sites(Draft *draft, const Sites *sites) {
    uint32_t site_count = sites_count(sites);
    Total all = {0}, *totals = memset(draft->totals, 0, site_count * sizeof *totals);
    for (const Block *block = draft->blocks; block < draft->blocks + draft->block_count; block++) {
        if (block->generation != sites_generation(sites) || block->site >= site_count) continue;
        double allocated = block->weight * (double)block->size;
        double resident = allocated * (block->size < LEAST_CHECKED_BYTES ? 1 : resident_share(block->address, block->size));
        Total *total = &totals[block->site];
        *total = (Total){total->resident + resident, total->allocated + allocated, Py_MAX(total->largest, block->size)};
        all = (Total){all.resident + resident, all.allocated + allocated, 0};
    }
    draft->resident = (size_t)all.resident;
    put(draft, "\"sites\":[");
    const char *comma = "";
    for (uint32_t index = 0; index < site_count; index++) {
        const Total *total = &totals[index];
        if (total->resident <= LEAST_SHARE * all.resident && total->allocated <= LEAST_SHARE * all.allocated) continue;
        put(draft, "%s{\"number\":%u,\"resident\":%zu,\"allocated\":%zu,\"largest\":%zu,\"time\":%lld,", comma, index,
            (size_t)total->resident, (size_t)total->allocated, total->largest,
            milliseconds(site_at(sites, index)->sampled_at));
        put(draft, "\"is_mapping\":%d,", site_at(sites, index)->pool == MAPPING);
        put_origin(draft, sites, index);
        put(draft, "}");
        comma = ",";
    }
    put(draft, "],");
}

static void put_frames(Draft *draft, const Sites *sites) {
    put(draft, "\"frames\":{");
    const char *comma = "";
    for (uint32_t index = 0; index < 8 * sizeof draft->is_frame_used; index++) {
        if (!(draft->is_frame_used[index / 8] >> index % 8 & 1)) continue;
        const Frame *frame = frame_at(sites, index);
        put(draft, "%s\"%u\":[", comma, index);
        put_text(draft, frame->file);
        put(draft, ",%d,", frame->line);
        put_text(draft, frame->function);
        put(draft, "]");
        comma = ",";
    }
    put(draft, "}");
}

/* Site stores are measured. Our other mappings, such as a heap copy, are written as they are made. */
static size_t own_resident_bytes(void) {
    double resident = (double)LOAD(own_mapped_bytes) - (double)reserve_bytes();
    for (Table **table = (Table *[]){&trace, &coarse_table, &device_table, NULL}; *table; table++) {
        const Sites *sites = begin_access(*table);
        if (!sites) continue;
        resident -= (double)sites_mapped_bytes(sites) * (1 - resident_share((uintptr_t)sites, sites_mapped_bytes(sites)));
        end_access();
    }
    return (size_t)Py_MAX(resident, 0);
}

/* Composes a record from the draft's blocks. It reads the sites with no lock, so the caller must keep them mapped. */
bool record_compose(Draft *draft, const Sites *sites, const Situation *situation) {
    Refusal refused = situation->refusal;
    draft->text.size = draft->has_failed = 0;
    memset(draft->is_frame_used, 0, sizeof draft->is_frame_used);
    put(draft, "{\"format\":1,\"pid\":%d,\"time\":%lld,\"step\":%lld,\"generation\":%u,", getpid(),
        milliseconds(seconds_on(CLOCK_REALTIME)), situation->step, sites_generation(sites));
    put(draft, "\"address_space\":%zu,\"rss\":%zu,\"anonymous\":%zu,\"inherited\":%zu,", situation->sizes.address_space,
        situation->sizes.resident, situation->sizes.anonymous, situation->inherited);
    put(draft, "\"older\":%zu,", situation->older);
    put(draft, "\"own_address_space\":%zu,\"own_resident\":%zu,", own_address_space(), own_resident_bytes());
    if (refused.size) {
        put(draft, "\"refusal\":{\"bytes\":%zu,\"time\":%lld,", refused.size, milliseconds(refused.time));
        put_origin(draft, sites, refused.site);
        put(draft, "},");
    }
    put_name(draft);
    put_sites(draft, sites);
    put_frames(draft, sites);
    put(draft, "}");
    return !draft->has_failed;
}

/* Does nothing if the folder does not exist. */
void record_save(const Column *text, const char *folder, const char *kind) {
    char draft[32], name[32];
    snprintf(draft, sizeof draft, "%ld.draft", syscall(SYS_gettid));
    snprintf(name, sizeof name, "%d.%s", getpid(), kind);
    if (*folder) replace_file(folder, name, draft, text->data, text->size);
}
