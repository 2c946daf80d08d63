/* A heap copy in progress, which copy.c fills and copy_result.c hands to Python. */
#ifndef LEAKWATCH_COPY_H
#define LEAKWATCH_COPY_H

#include "pages.h"

#pragma GCC visibility push(hidden)

#define TYPE_BITS 17
#define DIRECTORY_BITS 17
#define SAMPLE_FILTER_BITS 20
/* The memory that the analysis needs for each node, besides the node itself. */
#define ANALYSIS_BYTES 20
/* Each root, hit, device tensor, type and base becomes a row of Python objects. The memory and time for a row are
 * budgeted when it is found, so that the limits cover building the result too. */
#define ROW_BYTES 400
#define ROW_SECONDS 2e-6
#define CODE_BITS 12
#define GLOBALS_BITS 8
/* Nearly all the time goes on cache misses. So references are gathered in batches, and each target is prefetched AHEAD
 * iterations before it is read. */
#define BATCH 512
#define AHEAD 12

/* `HeapCopy` in heap.py documents these fields and flags. */
typedef struct {
    uint64_t address : 48, type : 16;
    uint32_t first_edge, length;
    float bytes;
    uint32_t references : 24, flags : 8;
} Node;

enum { CAPPED = 1, LIKE_LOCALS = 2, LARGE_BUFFER = 4, HAS_GRAPH = 8, ON_DEVICE = 16, MODULE_GLOBALS = 32, FROM_LISTS = 64 };
/* The first two type numbers mark a frame's locals and its temporaries, which are not objects. */
enum { LOCALS_TYPE, TEMPORARIES_TYPE, FIRST_REAL_TYPE };

/* While the GIL is held, an edge is an address and a position. It is resolved to a node's number later. */
typedef union {
    uint64_t unresolved;
    struct {
        uint32_t target, position;
    };
} Edge;

typedef struct {
    PyTypeObject *type;
    const Layout *layout;
    bool is_plain; /* a number or a string: no node, unless it is sampled or large */
    uint8_t header_bytes, pointer_words;
} Type;

typedef struct {
    uint32_t block, node, is_the_object;
} Hit;

/* An int that may be the address of native memory, as ctypes gives it. `Given` in scan.c says why it is inverted. */
typedef struct {
    uint64_t inverted_address, node;
} Handle;

/* A buffer whose bytes a node has been given. */
typedef struct {
    uint64_t inverted_address, node;
    uint64_t shared_bytes; /* those in a mapped file or in shared memory */
} Buffer;

typedef struct {
    uint32_t node;
    RootKind kind;
    PyObject *module_name;
    FramePlace place;
} Root;

typedef struct {
    PyObject *child;
    uint32_t parent, position;
} Reference;

typedef struct {
    Layouts layouts;
    Pages pages;             /* with a table, sizes are what the kernel counts, and these two are filled: */
    Column buffers, shared;  /* of `Buffer`: those with only own pages, and the others */
    Reference batch[BATCH + AHEAD];
    size_t batched;
    Column nodes, edges, types, leaves, roots, hits, blocks, device_tensors, handles, postponed, tables;
    struct Tables {
        uint32_t types[1 << TYPE_BITS]; /* position + 1 */
        struct {
            uint32_t number, leaf; /* position + 1 */
        } directory[1 << DIRECTORY_BITS];
        uint8_t sampled[(1 << SAMPLE_FILTER_BITS) / 8];
        uint8_t pointers_to_block[2 * MAX_BLOCKS];
        /* These two are indexed by a hash of the address. A collision does no harm. */
        uint8_t frames_of_code[1 << CODE_BITS];
        uint32_t root_of_globals[1 << GLOBALS_BITS];
    } *table;
    size_t expanded;   /* the node whose references are being gathered */
    size_t with_edges; /* how many nodes have had their first edge set */
    size_t absorbing;  /* the node that `absorbed_bytes` are for */
    double absorbed_bytes;
    size_t visits, rows, most_bytes;
    const Table *samples;
    uintptr_t heap_end;
    double deadline;
    int is_users_only; /* it leaves out what neither the user's modules nor any frame leads to */
    bool weighs_names; /* the keys of short dicts, which in a library are names, but in the user's data may be most of it */
    bool is_cut_short, follows_lists, has_repeats, has_own_frames;
    PyObject *self_name;
} Copy;

void copy_take(Copy *copy, PyObject *modules, PyObject *users);
/* A type's index among the copy's types, or 0 if there is no room for another. */
uint32_t copy_number_type(Copy *copy, PyTypeObject *type);

#pragma GCC visibility pop
#endif
