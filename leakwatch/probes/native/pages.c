#include "pages.h"

#include <unistd.h>

int pages_parse(PyObject *given, void *result) {
    Pages *pages = result;
    pages->shift = __builtin_ctz((unsigned)getpagesize());
    return given == Py_None || PyArg_ParseTuple(given, "y*w*", &pages->ranges, &pages->flags);
}

void pages_release(Pages *pages) {
    PyBuffer_Release(&pages->ranges);
    PyBuffer_Release(&pages->flags);
}

/* The first range that ends after the address, or NULL. */
static const PageRange *range_from(Pages *pages, uintptr_t address) {
    if (pages->last && address - pages->last->start < pages->last->end - pages->last->start) return pages->last;
    const PageRange *ranges = pages->ranges.buf;
    size_t count = (size_t)pages->ranges.len / sizeof *ranges, low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ranges[middle].end <= address) low = middle + 1;
        else high = middle;
    }
    return low < count ? pages->last = &ranges[low] : NULL;
}

PageBytes pages_take(Pages *pages, uintptr_t address, size_t size) {
    PageBytes bytes = {0};
    const size_t page = (size_t)1 << pages->shift;
    const uintptr_t end = address + size;
    for (const PageRange *range; address < end && (range = range_from(pages, address));) {
        address = Py_MAX(address, range->start);
        uint8_t *flags = (uint8_t *)pages->flags.buf + range->first_page + ((address - range->start) >> pages->shift);
        for (size_t part; address < Py_MIN(end, range->end); address += part, flags++) {
            part = Py_MIN(end - address, page - (address & (page - 1)));
            if (!*flags) continue; /* writing would make the kernel give the table a page */
            *(*flags & OWN_PAGE ? &bytes.own : &bytes.shared) += part;
            *flags = part == page ? 0 : *flags | HAS_SMALL_BLOCKS;
        }
    }
    return bytes;
}
