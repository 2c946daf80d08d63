/* A search of the whole process for the pointers that lead to some blocks. It runs without the GIL and takes no lock,
 * so the program goes on meanwhile. The kernel makes every read, so memory that goes away cannot fault. */
#ifndef LEAKWATCH_SCAN_H
#define LEAKWATCH_SCAN_H

#include "pages.h"

#include <sys/uio.h>

#pragma GCC visibility push(hidden)

#define WINDOW_BYTES ((size_t)64 * 1024)
#define WINDOW_WORDS (WINDOW_BYTES / sizeof(uintptr_t))
#define MOST_EXCLUDED 16
#define NONE UINT32_MAX

typedef struct {
    uintptr_t start, end;
} Range;

typedef struct {
    uintptr_t start, end;
    uintptr_t library_end; /* up to here it holds a library's variables */
    enum { MAIN_HEAP, WRITABLE, CONSTANTS } kind;
} Region;

/* One of malloc's blocks, or a block that is sought. */
typedef struct {
    uintptr_t start;
    size_t size : 55, is_free : 1, is_sought : 1, is_queued : 1;
    size_t is_skipped : 1;   /* it is large, and was taken for an array's data */
    size_t is_unchanged : 1; /* the second walk of the heap met it again */
    size_t is_shared : 1;    /* more than one array leads to it */
    size_t is_buffer : 1;    /* it is an object of the weighing's `buffer_class` */
    size_t is_tensor : 1;    /* it is a `TensorImpl` of torch's */
    size_t has_tail : 1;     /* it also owns the word after its end, where the next chunk's header starts */
    uint32_t root, object; /* the root that first led to it, and the nearest C++ object on that path */
} Chunk;

/* `TensorFields` in offsets.py */
typedef struct {
    unsigned long long table, storage, autograd, python_object, data, gradient, graph, edges, edge_words;
} TensorFields;

/* For a scan that gives every block's bytes to its owner, and does not ask whether any is lost. */
typedef struct {
    Pages pages;
    Py_buffer counted;    /* the copy's buffers, three words each, whose blocks are left alone */
    Py_buffer node_bytes; /* a float for each node, all 0 at first */
    Py_buffer array_kinds; /* a byte for each type: which kind of array it is, if any */
    struct {
        unsigned long long table, data, size;
    } buffer_class;       /* `BufferClass` in offsets.py */
    TensorFields tensor_fields;
    Column variables;     /* for each region, the address of one of its variables and the bytes that they all keep */
    size_t free_bytes;
} Weighing;

typedef struct {
    Weighing *weighing; /* or NULL */
    Column regions, chunks, roots, objects, queue;
    Column first_regions; /* those that there were at the start, once `regions` has been read again */
    Column spans; /* a cache of `Span`, once the list of chunks is complete */
    Column put_off; /* the chunks that only an inner pointer has led to so far */
    Column window; /* a copy of the memory in `loaded` */
    Range loaded;
    Range excluded[MOST_EXCLUDED]; /* our own tables, which point to every sampled block */
    size_t excluded_count, most_bytes, skipped_bytes_read;
    double deadline;
    pid_t pid;
    bool is_window_empty, has_given_up;
    bool is_at_arrays; /* it is within `follow_from_arrays` */
    bool is_at_tensors; /* it is within `follow_from_tensors` */
} Scan;

typedef void (*VisitChunk)(Scan *scan, Chunk chunk);

/* scan.c */

/* The index of the block that has this address, or NONE. */
uint32_t scan_chunk_at(const Scan *scan, uintptr_t address);
/* Gives a block to this root and queues it, unless it is taken. */
void scan_reach(Scan *scan, uint32_t index, uint32_t root, uint32_t object, bool is_inner);

/* scan_tensors.c */

void scan_take_tensor(Scan *scan, uintptr_t address, uint32_t root);
/* `words` are those of the block `from`, starting with its word number `first`. */
void scan_follow_tensor_part(Scan *scan, const uintptr_t *words, size_t count, size_t first, const Chunk *from);

/* scan_memory.c */

void scan_exclude(Scan *scan, const void *start, size_t size);
bool scan_is_over(Scan *scan);
/* Copies as many of the pieces as it can, and returns the bytes copied. */
size_t scan_read(Scan *scan, const struct iovec *pieces, size_t count, void *into);
/* The words of the window that has this address. Pages that are not resident read as zeros. NULL if none is. */
const uintptr_t *scan_window(Scan *scan, uintptr_t address);
/* The first of these regions that ends after the address, or NULL. */
const Region *scan_region_from(const Column *regions, uintptr_t address);
const Region *scan_region_at(const Scan *scan, uintptr_t address);
bool scan_is_mapped(uintptr_t address);
void scan_list_regions(Scan *scan, const char *maps_path);
/* Visits glibc's chunks in order of address. */
void scan_each_chunk(Scan *scan, VisitChunk visit);

#pragma GCC visibility pop
#endif
