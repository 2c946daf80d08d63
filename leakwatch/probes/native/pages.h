/* Which pages the kernel counts for this process. A heap's objects are weighed against this table, so that a buffer which
 * was never written, or which a forked worker still shares with its parent, has no weight. `probes/pages.py` fills it. */
#ifndef LEAKWATCH_PAGES_H
#define LEAKWATCH_PAGES_H

#include "heap.h"

#pragma GCC visibility push(hidden)

/* Each page has one byte. The values are those of pages.py. */
enum { OWN_PAGE = 1, SHARED_PAGE = 2, HAS_SMALL_BLOCKS = 4 };

typedef struct {
    uint64_t start, end, first_page;
} PageRange;

typedef struct {
    Py_buffer ranges, flags; /* the ranges are in order of address. Without a table, both are empty. */
    const PageRange *last;   /* the one that was found last */
    int shift;
} Pages;

typedef struct {
    size_t own, shared;
} PageBytes;

/* Parses None, or the two buffers. Release them with `pages_release`. */
int pages_parse(PyObject *given, void *pages);
void pages_release(Pages *pages);
/* The bytes of a block that count. The pages that lie wholly within it are struck off, so no other block counts them. */
PageBytes pages_take(Pages *pages, uintptr_t address, size_t size);

#pragma GCC visibility pop
#endif
