/* Gives each of torch's tensors its gradient and its autograd graph, by the fields that really lead there.
 *
 * Much of a `TensorImpl` and of a graph's node is never written, so they are full of stale pointers. A graph is deep, and
 * by any pointer most of it would be nearer to some parameter, or to a library's variable, than to its loss. */
#include "scan.h"

/* What a block is. During this search, that takes the place of the chunk's `object`. */
typedef union {
    struct {
        enum { TENSOR, SAVED_TENSOR, STORAGE, AUTOGRAD, NODE, EDGES } kind : 3;
        uint32_t words : 29; /* before a node's start, where `make_shared` has its counts; or of the edges in use */
    };
    uint32_t number;
} Part;

static Chunk *block_at(const Scan *scan, uintptr_t address) {
    uint32_t index = scan_chunk_at(scan, address);
    return index == NONE ? NULL : &ITEMS(scan->chunks, Chunk)[index];
}

static void take_part(Scan *scan, uintptr_t address, uint32_t root, Part part) {
    const Chunk *chunk = block_at(scan, address);
    if (!chunk || (part.kind <= SAVED_TENSOR && !(chunk->is_tensor && chunk->start == address))) return;
    if (part.kind == NODE) part.words = (address - chunk->start) / sizeof address;
    scan_reach(scan, (uint32_t)(chunk - ITEMS(scan->chunks, Chunk)), root, part.number, false);
}

/* For a block that need not be searched. */
static void take_whole(Scan *scan, uintptr_t address, uint32_t root) {
    Chunk *chunk = block_at(scan, address);
    if (!chunk || chunk->is_queued) return;
    chunk->root = root;
    chunk->is_queued = true;
}

void scan_take_tensor(Scan *scan, uintptr_t address, uint32_t root) { take_part(scan, address, root, (Part){{.kind = TENSOR}}); }

void scan_follow_tensor_part(Scan *scan, const uintptr_t *words, size_t count, size_t first, const Chunk *from) {
    const TensorFields *fields = &scan->weighing->tensor_fields;
    const Part part = {.number = from->object};
#define WORD(index) ((index) - first < count ? words[(index) - first] : 0)
#define TAKE(address, ...) take_part(scan, address, from->root, (Part){{__VA_ARGS__}})
    if (part.kind == TENSOR) TAKE(WORD(fields->autograd), .kind = AUTOGRAD);
    if (part.kind == TENSOR || part.kind == SAVED_TENSOR) {
        TAKE(WORD(fields->storage), .kind = STORAGE);
        take_whole(scan, WORD(fields->python_object), from->root);
    } else if (part.kind == STORAGE) {
        take_whole(scan, WORD(fields->data), from->root);
    } else if (part.kind == AUTOGRAD) {
        TAKE(WORD(fields->gradient), .kind = TENSOR);
        TAKE(WORD(fields->graph), .kind = NODE);
    } else if (part.kind == NODE) {
        uintptr_t start = WORD(part.words + fields->edges), end = WORD(part.words + fields->edges + 1);
        TAKE(start, .kind = EDGES, .words = (end - start) / sizeof start);
        /* Each operation has fields of its own for what it saves. */
        for (size_t at = 0; at < count; at++) TAKE(words[at], .kind = SAVED_TENSOR);
    } else {
        for (size_t at = first; at < Py_MIN(first + count, part.words); at++)
            if (at % fields->edge_words == 0) TAKE(WORD(at), .kind = NODE);
    }
}
