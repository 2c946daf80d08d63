/* Writes a record without the GIL and without malloc. probes/recorder.py reads it. */
#include "recorder.h"

#include <dlfcn.h>

#include "kernel.h"

/* A site with less than this share of the ledger is left out, which also bounds their number. */
#define LEAST_SHARE 0.001
/* Only a block of this size is likely to have pages that were never written. */
#define LEAST_CHECKED_BYTES (128 * 1024)
#define PAGES_AT_ONCE 16384

typedef struct {
    double resident, allocated;
    size_t largest;
} Total;

typedef struct {
    Column *text;
    bool has_failed;
    uint8_t is_used[MAX_FRAMES / 8];
} Writer;

Sizes read_sizes(void) {
    char text[128] = "";
    size_t page = (size_t)getpagesize(), size = 0, resident = 0, shared = 0;
    if (read_file("/proc/self/statm", text, sizeof text - 1) > 0) sscanf(text, "%zu %zu %zu", &size, &resident, &shared);
    return (Sizes){size * page, resident * page, (resident - shared) * page};
}

/* Of a block of one page or more. */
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

static void put_character(Writer *writer, char character) {
    char *place = column_add(writer->text, 1);
    if (place) *place = character;
    else writer->has_failed = true;
}

/* No floating point, whose form depends on the program's locale. */
__attribute__((format(printf, 2, 3))) static void put(Writer *writer, const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (const char *each = text; *each; each++) put_character(writer, *each);
}

static void put_text(Writer *writer, Text text) {
    put_character(writer, '"');
    for (int32_t at = 0; at < text.length; at++) {
        Py_UCS4 code = PyUnicode_READ(text.kind, text.data, at);
        if (code > 0xFFFF) put(writer, "\\u%04x\\u%04x", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
        else if (code < ' ' || code > '~' || code == '"' || code == '\\') put(writer, "\\u%04x", code);
        else put_character(writer, (char)code);
    }
    put_character(writer, '"');
}

static long long milliseconds(double seconds) { return (long long)(1000 * seconds); }

/* Its frames or, on a thread that has none, the library that asked. */
static void put_origin(Writer *writer, uint32_t index) {
    const Site *site = site_at(ledger.sites, index);
    Dl_info library;
    put(writer, "\"stack\":[");
    for (int at = 0; at < site->depth; at++) {
        uint32_t frame = site_frames(ledger.sites, site)[at];
        writer->is_used[frame / 8] |= (uint8_t)(1 << frame % 8);
        put(writer, at ? ",%u" : "%u", frame);
    }
    const char *path = !site->depth && dladdr(site->caller, &library) ? library.dli_fname : "";
    put(writer, "],\"binary\":");
    put_text(writer, (Text){path, (int32_t)strlen(path), 1});
}

static void put_sites(Writer *writer, const Block *blocks, size_t count, Total *totals, uint32_t site_count) {
    Total all = {0};
    for (const Block *block = blocks; block < blocks + count; block++) {
        double allocated = block->weight * (double)block->size;
        double resident = allocated * (block->size < LEAST_CHECKED_BYTES ? 1 : resident_share(block->address, block->size));
        Total *total = &totals[block->site];
        *total = (Total){total->resident + resident, total->allocated + allocated, Py_MAX(total->largest, block->size)};
        all = (Total){all.resident + resident, all.allocated + allocated, 0};
    }
    put(writer, "\"sites\":[");
    const char *comma = "";
    for (uint32_t index = 0; index < site_count; index++) {
        const Total *total = &totals[index];
        if (total->resident <= LEAST_SHARE * all.resident && total->allocated <= LEAST_SHARE * all.allocated) continue;
        put(writer, "%s{\"number\":%u,\"resident\":%zu,\"allocated\":%zu,\"largest\":%zu,\"time\":%lld,", comma, index,
            (size_t)total->resident, (size_t)total->allocated, total->largest,
            milliseconds(site_at(ledger.sites, index)->sampled_at));
        put(writer, "\"is_mapping\":%d,", site_at(ledger.sites, index)->pool == MAPPING);
        put_origin(writer, index);
        put(writer, "}");
        comma = ",";
    }
    put(writer, "],");
}

static void put_frames(Writer *writer) {
    put(writer, "\"frames\":{");
    const char *comma = "";
    for (uint32_t index = 0; index < MAX_FRAMES; index++) {
        if (!(writer->is_used[index / 8] >> index % 8 & 1)) continue;
        const Frame *frame = frame_at(ledger.sites, index);
        put(writer, "%s\"%u\":[", comma, index);
        put_text(writer, frame->file);
        put(writer, ",%d,", frame->line);
        put_text(writer, frame->function);
        put(writer, "]");
        comma = ",";
    }
    put(writer, "}");
}

/* One caller at a time, who keeps the sites from being dropped. They are read with no lock, as they
 * never change. The arrays are static, since there may be no memory to be had. */
bool record_compose(Column *text, const Situation *situation) {
    static Block blocks[MAX_BLOCKS];
    static Total totals[MAX_SITES];
    Writer writer = {.text = text};
    if (!ledger.slots) return false;
    size_t count = table_copy_blocks(&ledger, blocks, MAX_BLOCKS);
    table_lock();
    uint32_t site_count = sites_count(ledger.sites);
    Refusal refused = refusal;
    table_unlock();
    text->size = 0;
    put(&writer, "{\"format\":1,\"pid\":%d,\"time\":%lld,\"step\":%lld,\"generation\":%u,", getpid(),
        milliseconds(seconds_on(CLOCK_REALTIME)), situation->step, ledger.generation);
    put(&writer, "\"address_space\":%zu,\"rss\":%zu,\"anonymous\":%zu,\"inherited\":%zu,", situation->sizes.address_space,
        situation->sizes.resident, situation->sizes.anonymous, situation->inherited);
    if (refused.size) {
        put(&writer, "\"refusal\":{\"bytes\":%zu,\"time\":%lld,", refused.size, milliseconds(refused.time));
        put_origin(&writer, refused.site);
        put(&writer, "},");
    }
    put_sites(&writer, blocks, count, memset(totals, 0, site_count * sizeof *totals), site_count);
    put_frames(&writer);
    put(&writer, "}");
    return !writer.has_failed;
}

/* A folder that is missing is not made. */
void record_save(const Column *text, const char *folder, const char *kind) {
    char draft[PATH_MAX + 32], path[PATH_MAX + 32];
    snprintf(draft, sizeof draft, "%s/%d.draft", folder, getpid());
    snprintf(path, sizeof path, "%s/%d.%s", folder, getpid(), kind);
    if (*folder) replace_file(path, draft, text->data, text->size);
}
