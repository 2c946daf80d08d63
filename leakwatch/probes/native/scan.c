/* Finds what leads to each sought block: a Python object, a library's variable, other memory, or nothing.
 *
 * Any word that points into a block counts, as in LeakSanitizer. The search goes breadth first from all objects and
 * variables at once, so a block goes to the nearest. A pointer into the middle of a block is often a stale one, and so
 * is one on a stack or in other memory, so those only get what is left after that.
 *
 * The program allocates meanwhile, and a new block, such as a list's new head, may be all that leads to the old ones. So
 * before a block is called lost, the heap is walked again and all that is new in it is searched too. */
#include "scan.h"

#include "loader.h"

/* A block this large is not searched if its first, middle and last window have no pointer: it is an array's data. */
#define LARGE_BLOCK_BYTES (16 << 20)
/* Before a block is called lost, this much of those is searched after all. That takes about a quarter of a second. */
#define MOST_SKIPPED_BYTES ((size_t)512 << 20)
/* Smaller blocks are read many at a time. */
#define SMALL_BLOCK_BYTES 8192
#define MOST_PIECES 512
#define MOST_CLASSES 8
/* A block's owner points this near to its start, after any header or alignment. */
#define NEAR_START_BYTES 64
/* An array of JAX's or a variable of TensorFlow's is fewer pointers than this away from its data. */
#define ARRAY_DEPTH 10

/* The cache of spans covers a gigabyte. It saves about a quarter of the time with torch loaded. */
#define SPAN_BITS 14
#define SPANS (1 << 16)

/* The order is that of `KeeperKind` in readings.py. */
typedef enum { NOTHING, PYTHON_OBJECT, VARIABLE, OTHER_MEMORY } KeeperKind;

/* The order is that of `_array_kind` in pointers.py. */
enum { NO_ARRAY, UNSIZED_ARRAY, TORCH_TENSOR };

/* A word outside all blocks that points into one. */
typedef struct {
    uintptr_t address;
    uint32_t chunk, node;
    bool is_inner;
    char array_kind; /* of the object that it lies in */
} Pointer;

/* The chunks among which to look for any address that has these high bits. */
typedef struct {
    uint64_t high_bits;
    uint32_t first, last;
} Span;

/* A block that starts with the address of a table of virtual functions. */
typedef struct {
    uintptr_t table;
    uint32_t outer;
} NativeObject;

/* The caller inverts each address, so that its own arrays do not point to the blocks. */
typedef struct {
    uint64_t inverted_address, number; /* a sought block's size, or the node that has a handle */
} Given;

/* `_ANSWER` in pointers.py reads this. */
typedef struct {
    uint64_t kind, root; /* a node, or the pointer's address */
    struct {
        uint64_t number, table;
    } objects[MOST_CLASSES]; /* the nearest first */
} Answer;

#define COLUMNS_OF(scan) \
    (Column *[]){&(scan)->regions, &(scan)->first_regions, &(scan)->chunks,  &(scan)->roots, &(scan)->objects, \
                 &(scan)->queue,   &(scan)->put_off,       &(scan)->window, &(scan)->spans, NULL}

extern const char __ehdr_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));

static size_t bytes_of(const Chunk *chunk) { return chunk->size / 8 * 8 + 8 * chunk->has_tail; }

static uint32_t search_chunks(const Chunk *chunks, size_t low, size_t high, uintptr_t address) {
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (chunks[middle].start <= address) low = middle;
        else high = middle;
    }
    return (uint32_t)low;
}

/* The last chunk that starts at this address or before it. */
static Chunk *chunk_before(const Scan *scan, uintptr_t address) {
    Chunk *chunks = ITEMS(scan->chunks, Chunk);
    size_t count = COUNT(scan->chunks, Chunk);
    if (!count || address < chunks[0].start) return NULL;
    if (address >= chunks[count - 1].start) return &chunks[count - 1];
    if (!scan->spans.data) return &chunks[search_chunks(chunks, 0, count, address)];
    uintptr_t bits = address >> SPAN_BITS;
    Span *span = &ITEMS(scan->spans, Span)[bits % SPANS];
    if (span->high_bits != bits)
        *span = (Span){bits, search_chunks(chunks, 0, count, bits << SPAN_BITS), search_chunks(chunks, 0, count, ((bits + 1) << SPAN_BITS) - 1)};
    return &chunks[search_chunks(chunks, span->first, span->last + 1, address)];
}

static bool has_address(const Chunk *chunk, uintptr_t address) { return chunk && address - chunk->start < chunk->size; }

/* A pointer to a block's tail is malloc's own if the next chunk is free. Otherwise it may be to the block's last field. */
uint32_t scan_chunk_at(const Scan *scan, uintptr_t address) {
    const Chunk *chunks = ITEMS(scan->chunks, Chunk), *chunk = chunk_before(scan, address);
    if (!chunk || chunk->is_free) return NONE;
    bool is_tail = address - chunk->start < bytes_of(chunk) && chunk + 1 < chunks + COUNT(scan->chunks, Chunk) &&
                   chunk[1].start == chunk->start + bytes_of(chunk) + 8 && !chunk[1].is_free;
    return has_address(chunk, address) || is_tail ? (uint32_t)(chunk - chunks) : NONE;
}

static void add_chunk(Scan *scan, Chunk chunk) {
    Chunk *added = column_add(&scan->chunks, sizeof chunk);
    chunk.root = chunk.object = NONE;
    if (added) *added = chunk;
    else scan->has_given_up = true;
}

/* Adds those that are none of glibc's, such as mappings and small objects. Both lists are in order of address. */
static void add_sought(Scan *scan, const Given *sought, size_t count) {
    size_t known = COUNT(scan->chunks, Chunk), added = known;
    for (size_t at = 0; at < count; at++) added += !has_address(chunk_before(scan, ~sought[at].inverted_address), ~sought[at].inverted_address);
    if (!column_reserve(&scan->chunks, added * sizeof(Chunk))) {
        scan->has_given_up = true;
        return;
    }
    Chunk *chunks = ITEMS(scan->chunks, Chunk);
    for (size_t at = count, last = added; at-- > 0;) {
        uintptr_t address = ~sought[at].inverted_address;
        while (known && chunks[known - 1].start > address) chunks[--last] = chunks[--known];
        Chunk *before = known ? &chunks[known - 1] : NULL;
        if (has_address(before, address)) before->is_sought = true;
        else chunks[--last] = (Chunk){.start = address, .size = sought[at].number, .is_sought = true, .root = NONE, .object = NONE};
    }
    scan->chunks.size = added * sizeof(Chunk);
}

static void add_pointer(Scan *scan, Pointer pointer) {
    Pointer *added = column_add(&scan->roots, sizeof pointer);
    if (added) *added = pointer;
    else scan->has_given_up = true;
}

static uint32_t node_of(const Scan *scan, uint32_t root) { return ITEMS(scan->roots, Pointer)[root].node; }

/* Both queues have room for every chunk. */
void scan_reach(Scan *scan, uint32_t index, uint32_t root, uint32_t object, bool is_inner) {
    Chunk *chunk = &ITEMS(scan->chunks, Chunk)[index];
    if (scan->is_at_arrays && chunk->is_queued && chunk->root != NONE && !is_inner)
        chunk->is_shared |= node_of(scan, chunk->root) != node_of(scan, root);
    if (chunk->is_queued || (is_inner && chunk->root != NONE)) return;
    chunk->root = root;
    chunk->object = object;
    chunk->is_queued = !is_inner;
    *(uint32_t *)column_add(is_inner ? &scan->put_off : &scan->queue, sizeof index) = index;
}

/* An int is its own hash, which a dict or a set stores beside it. Ours have the address of every sample. */
static bool is_int_of(Scan *scan, uintptr_t address, uintptr_t value) {
    struct {
        PyVarObject head;
        digit digits[2];
    } copy;
    if (address % 8 || !scan_region_at(scan, address)) return false; /* it may point into a device or a mapped file */
    return scan_read(scan, &(struct iovec){(void *)address, sizeof copy}, 1, &copy) == sizeof copy &&
           copy.head.ob_base.ob_type == &PyLong_Type && copy.digits[0] == (value & PyLong_MASK);
}

static bool is_hash(Scan *scan, const uintptr_t *words, size_t count, size_t at) {
    return (at + 1 < count && is_int_of(scan, words[at + 1], words[at])) || (at && is_int_of(scan, words[at - 1], words[at]));
}

/* Follows the words at `address`, which belong to `from` or to no block. Returns how many point into a block. */
static size_t follow(Scan *scan, const uintptr_t *words, size_t count, uintptr_t address, const Chunk *from) {
    size_t found = 0;
    if (scan->is_at_tensors) {
        scan_follow_tensor_part(scan, words, count, (address - from->start) / sizeof *words, from);
        return 1;
    }
    if (scan->is_at_arrays && from->is_shared && from->size <= SMALL_BLOCK_BYTES) return 0;
    for (size_t at = 0; at < count; at++) {
        /* An int's digits can equal a low address. The heap's copy lists the ints that may be handles. */
        if (at >= 2 && words[at - 2] == (uintptr_t)&PyLong_Type) continue;
        uint32_t index = scan_chunk_at(scan, words[at]);
        if (index == NONE) continue;
        const Chunk *chunk = &ITEMS(scan->chunks, Chunk)[index];
        bool is_inner = words[at] - chunk->start > NEAR_START_BYTES;
        if (chunk->is_sought && !chunk->is_queued && !is_inner && is_hash(scan, words, count, at)) continue;
        found++;
        if (from) scan_reach(scan, index, from->root, from->object, is_inner);
        else add_pointer(scan, (Pointer){address + at * sizeof *words, index, NONE, is_inner, NO_ARRAY});
    }
    return found;
}

static size_t follow_range(Scan *scan, uintptr_t start, uintptr_t end, const Chunk *from) {
    size_t found = 0;
    for (start = (start + 7) / 8 * 8; start < end && !scan->has_given_up; start = scan->loaded.end) {
        const Region *region = scan_region_from(&scan->regions, start);
        if (!region || (start = Py_MAX(start, region->start)) >= end) break;
        const uintptr_t *words = scan_window(scan, start);
        if (words) found += follow(scan, words + start % WINDOW_BYTES / 8, (Py_MIN(end, scan->loaded.end) - start) / 8, start, from);
    }
    return found;
}

static void find_roots(Scan *scan) {
    const Chunk *chunk = ITEMS(scan->chunks, Chunk), *last = chunk + COUNT(scan->chunks, Chunk);
    uintptr_t from = 0;
    for (size_t at = 0; at < COUNT(scan->regions, Region); at++) {
        const Region *region = &ITEMS(scan->regions, Region)[at];
        if (region->kind == CONSTANTS) continue;
        for (from = Py_MAX(from, region->start); chunk < last && chunk->start < region->end; chunk++) {
            follow_range(scan, from, chunk->start, NULL);
            from = Py_MAX(from, chunk->start + chunk->size + 16 * chunk->has_tail);
        }
        follow_range(scan, from, region->end, NULL);
    }
}

/* The copy of the heap has counted this block. It gets no owner here, and is not searched. */
static void leave_alone(Scan *scan, uintptr_t address) {
    uint32_t index = scan_chunk_at(scan, address);
    if (index != NONE) ITEMS(scan->chunks, Chunk)[index].is_queued = true;
}

/* Gives each pointer that lies within a Python object that object's node. A large object is a block, and a root too. */
static void find_nodes(Scan *scan, const Py_buffer *nodes, const Py_buffer *sizes) {
    size_t count = COUNT(scan->roots, Pointer), types = (size_t)sizes->len / sizeof(uint32_t);
    for (Py_ssize_t node = 0; node < nodes->len / nodes->itemsize; node++) {
        uint64_t word = *(uint64_t *)((char *)nodes->buf + node * nodes->strides[0]);
        uintptr_t start = word << 16 >> 16, end = start + (word >> 48 < types ? ((uint32_t *)sizes->buf)[word >> 48] : 0);
        Pointer *pointers = ITEMS(scan->roots, Pointer);
        size_t low = 0, high = count;
        while (low < high) {
            size_t middle = (low + high) / 2;
            if (pointers[middle].address < start) low = middle + 1;
            else high = middle;
        }
        char array_kind = scan->weighing && end > start ? ((char *)scan->weighing->array_kinds.buf)[word >> 48] : NO_ARRAY;
        for (; low < count && pointers[low].address < end; low++) {
            pointers[low].node = (uint32_t)node;
            pointers[low].array_kind = array_kind;
        }
        uint32_t own = end > start ? scan_chunk_at(scan, start) : NONE;
        if (own != NONE && !ITEMS(scan->chunks, Chunk)[own].is_sought) add_pointer(scan, (Pointer){start, own, (uint32_t)node, false, array_kind});
        if (scan->weighing && end == start) leave_alone(scan, start);
        if (node % ITERATIONS_PER_CLOCK_READ == 0 && scan_is_over(scan)) return;
    }
}

static KeeperKind kind_of(const Scan *scan, const Pointer *pointer) {
    if (pointer->node != NONE) return PYTHON_OBJECT;
    const Region *region = scan_region_at(scan, pointer->address);
    return region && pointer->address < region->library_end ? VARIABLE : OTHER_MEMORY;
}

/* A list's links all have one class, which is noted once. */
static void note_class(Scan *scan, Chunk *chunk, uintptr_t first_word) {
    const Region *region = scan_region_at(scan, first_word);
    if (!region || region->kind != CONSTANTS || scan->is_at_tensors) return;
    chunk->is_buffer = scan->weighing && first_word == scan->weighing->buffer_class.table;
    if (chunk->object != NONE && ITEMS(scan->objects, NativeObject)[chunk->object].table == first_word) return;
    NativeObject *added = column_add(&scan->objects, sizeof *added);
    if (!added) return;
    *added = (NativeObject){first_word, chunk->object};
    chunk->object = (uint32_t)COUNT(scan->objects, NativeObject) - 1;
}

static void follow_large(Scan *scan, Chunk *chunk) {
    uintptr_t start = chunk->start, end = start + bytes_of(chunk), middle = start + chunk->size / 2;
    const uintptr_t *words = scan_window(scan, start);
    if (words) note_class(scan, chunk, words[start % WINDOW_BYTES / 8]);
    size_t window = Py_MIN(WINDOW_BYTES, chunk->size / 16 * 8);
    if ((chunk->size < LARGE_BLOCK_BYTES && !scan->is_at_arrays) || follow_range(scan, start, start + window, chunk) ||
        follow_range(scan, middle, middle + window, chunk) || follow_range(scan, end - window, end, chunk))
        follow_range(scan, start, end, chunk);
    else chunk->is_skipped = true;
}

static Chunk *queued(const Scan *scan, size_t place) { return &ITEMS(scan->chunks, Chunk)[ITEMS(scan->queue, uint32_t)[place]]; }

/* Reads the small blocks from one place in the queue up to another, and returns how many it is done with. */
static size_t follow_small(Scan *scan, size_t first, size_t end) {
    struct iovec *pieces = (struct iovec *)(scan->window.data + WINDOW_BYTES);
    size_t count = 0, total = 0, done = 0;
    for (; count < MOST_PIECES && first + count < end; count++) {
        const Chunk *chunk = queued(scan, first + count);
        if (chunk->size > SMALL_BLOCK_BYTES || (total += bytes_of(chunk)) > WINDOW_BYTES) break;
        bool is_readable = chunk->has_tail || scan_region_at(scan, chunk->start); /* a sought mapping may be of a device */
        pieces[count] = (struct iovec){(void *)chunk->start, is_readable ? bytes_of(chunk) : 0};
    }
    scan->loaded = (Range){0};
    const uintptr_t *words = ITEMS(scan->window, uintptr_t);
    for (size_t left = scan_read(scan, pieces, count, scan->window.data); done < count; done++) {
        size_t size = pieces[done].iov_len;
        if (size > left) return done + 1; /* it has been unmapped */
        if (size) note_class(scan, queued(scan, first + done), *words);
        follow(scan, words, size / 8, queued(scan, first + done)->start, queued(scan, first + done));
        words += size / 8;
        left -= size;
    }
    return done;
}

static void take_up_inner_pointers(Scan *scan) {
    for (size_t at = 0; at < COUNT(scan->put_off, uint32_t); at++) {
        uint32_t index = ITEMS(scan->put_off, uint32_t)[at];
        scan_reach(scan, index, ITEMS(scan->chunks, Chunk)[index].root, ITEMS(scan->chunks, Chunk)[index].object, false);
    }
    scan->put_off.size = 0;
}

/* Returns how many blocks it is done with. */
static size_t follow_next(Scan *scan, size_t next, size_t end) {
    if (queued(scan, next)->size <= SMALL_BLOCK_BYTES) return follow_small(scan, next, end);
    follow_large(scan, queued(scan, next));
    return 1;
}

static void follow_queue(Scan *scan, size_t next) {
    while ((next < COUNT(scan->queue, uint32_t) || scan->put_off.size) && !scan_is_over(scan)) {
        if (next == COUNT(scan->queue, uint32_t)) take_up_inner_pointers(scan);
        else next += follow_next(scan, next, COUNT(scan->queue, uint32_t));
    }
}

/* Arrays get the first claim to large blocks with no pointers, or a stale pointer in some cache would be nearer to their
 * data than they are. They do not search through what several of them lead to, such as their device. */
static void follow_from_arrays(Scan *scan) {
    scan->is_at_arrays = true;
    for (uint32_t root = 0; root < COUNT(scan->roots, Pointer); root++) {
        const Pointer *pointer = &ITEMS(scan->roots, Pointer)[root];
        if (pointer->array_kind == UNSIZED_ARRAY) scan_reach(scan, pointer->chunk, root, NONE, pointer->is_inner);
    }
    for (size_t depth = 0, next = 0; depth < ARRAY_DEPTH; depth++)
        for (size_t end = COUNT(scan->queue, uint32_t); next < end && !scan_is_over(scan);) next += follow_next(scan, next, end);
    for (Chunk *chunk = ITEMS(scan->chunks, Chunk), *last = chunk + COUNT(scan->chunks, Chunk); chunk < last; chunk++) {
        if (chunk->root == NONE || chunk->is_skipped) continue;
        chunk->root = chunk->object = NONE;
        chunk->is_queued = false;
    }
    scan->queue.size = scan->put_off.size = 0;
    scan->is_at_arrays = false;
}

/* Leaves the blocks that it has given to tensors in the queue, and returns their number. */
static size_t follow_from_tensors(Scan *scan) {
    scan->is_at_tensors = true;
    for (uint32_t root = 0; root < COUNT(scan->roots, Pointer); root++) {
        const Pointer *pointer = &ITEMS(scan->roots, Pointer)[root];
        if (pointer->array_kind == TORCH_TENSOR) scan_take_tensor(scan, ITEMS(scan->chunks, Chunk)[pointer->chunk].start, root);
    }
    follow_queue(scan, 0);
    scan->is_at_tensors = false;
    for (size_t at = 0; at < COUNT(scan->queue, uint32_t); at++) queued(scan, at)->object = NONE;
    return COUNT(scan->queue, uint32_t);
}

static void follow_from_roots(Scan *scan, bool of_other_memory) {
    size_t next = COUNT(scan->queue, uint32_t);
    for (uint32_t root = (uint32_t)COUNT(scan->roots, Pointer); root-- > 0;) { /* objects that are blocks come first */
        const Pointer *pointer = &ITEMS(scan->roots, Pointer)[root];
        if ((kind_of(scan, pointer) == OTHER_MEMORY) == of_other_memory) scan_reach(scan, pointer->chunk, root, NONE, pointer->is_inner);
    }
    follow_queue(scan, next);
}

static bool seems_to_have_lost(const Scan *scan) {
    for (const Chunk *chunk = ITEMS(scan->chunks, Chunk), *last = chunk + COUNT(scan->chunks, Chunk); chunk < last; chunk++)
        if (chunk->is_sought && !chunk->is_free && chunk->root == NONE) return !scan->has_given_up;
    return false;
}

static void follow_skipped(Scan *scan) {
    if (!seems_to_have_lost(scan)) return;
    for (size_t at = 0; at < COUNT(scan->queue, uint32_t); at++) {
        Chunk *chunk = queued(scan, at);
        if (!chunk->is_skipped || scan->skipped_bytes_read + chunk->size > MOST_SKIPPED_BYTES) continue;
        size_t next = COUNT(scan->queue, uint32_t);
        scan->skipped_bytes_read += chunk->size;
        chunk->is_skipped = false;
        follow_range(scan, chunk->start, chunk->start + bytes_of(chunk), chunk);
        follow_queue(scan, next);
    }
}

/* The scan's own arrays point to the blocks, and may have been given addresses that are among the regions. */
static void exclude_our_own(Scan *scan) {
    scan->excluded_count = 0;
    scan_exclude(scan, __ehdr_start, (size_t)(_end - __ehdr_start));
    for (Table **table = (Table *[]){&trace, &coarse_table, NULL}; *table; table++)
        scan_exclude(scan, LOAD((*table)->slots), table_mapped_bytes(*table));
    for (Column **column = COLUMNS_OF(scan); *column; column++) scan_exclude(scan, (*column)->data, (*column)->capacity);
    scan->loaded = (Range){0};
}

/* The last root stands for all new memory, whose owner is not known. */
static void follow_new_range(Scan *scan, uintptr_t start, uintptr_t end) {
    follow_range(scan, start, end, &(Chunk){.root = (uint32_t)COUNT(scan->roots, Pointer) - 1, .object = NONE});
}

static void follow_if_new(Scan *scan, Chunk chunk) {
    Chunk *old = chunk_before(scan, chunk.start);
    if (chunk.is_free) return;
    if (old && !old->is_free && old->start == chunk.start && old->size == chunk.size) old->is_unchanged = true;
    else follow_new_range(scan, chunk.start, chunk.start + bytes_of(&chunk));
}

static void follow_new_parts(Scan *scan, const Region *region) {
    for (uintptr_t start = region->start; start < region->end;) {
        const Region *old = scan_region_from(&scan->first_regions, start);
        follow_new_range(scan, start, old ? Py_MIN(old->start, region->end) : region->end);
        start = old ? old->end : region->end;
    }
}

static void follow_new_memory(Scan *scan, const char *maps_path) {
    size_t next = COUNT(scan->queue, uint32_t);
    add_pointer(scan, (Pointer){.chunk = NONE, .node = NONE});
    scan->first_regions = scan->regions;
    scan->regions = (Column){0};
    scan_list_regions(scan, maps_path);
    exclude_our_own(scan);
    for (size_t at = 0; at < COUNT(scan->regions, Region); at++)
        if (ITEMS(scan->regions, Region)[at].kind != CONSTANTS) follow_new_parts(scan, &ITEMS(scan->regions, Region)[at]);
    scan_each_chunk(scan, follow_if_new);
    follow_queue(scan, next);
}

/* Nothing points to a block that has been freed either. */
static bool is_lost(const Scan *scan, const Chunk *chunk) {
    return chunk && !scan->has_given_up && (chunk->has_tail ? chunk->is_unchanged : scan_is_mapped(chunk->start));
}

static Answer answer_for(const Scan *scan, uintptr_t address) {
    uint32_t index = scan_chunk_at(scan, address);
    const Chunk *chunk = index == NONE ? NULL : &ITEMS(scan->chunks, Chunk)[index];
    if (!chunk || chunk->root == NONE) return (Answer){.kind = is_lost(scan, chunk) ? NOTHING : OTHER_MEMORY};
    const Pointer *root = &ITEMS(scan->roots, Pointer)[chunk->root];
    Answer answer = {.kind = kind_of(scan, root), .root = root->node == NONE ? root->address : root->node};
    for (uint32_t at = 0, object = chunk->object; at < MOST_CLASSES && object != NONE; at++) {
        answer.objects[at].number = object;
        answer.objects[at].table = ITEMS(scan->objects, NativeObject)[object].table;
        object = ITEMS(scan->objects, NativeObject)[object].outer;
    }
    return answer;
}

/* The data of an object of the `buffer_class`, unless that is one of malloc's blocks too. */
static size_t take_buffer(Scan *scan, Weighing *weighing, const Chunk *chunk) {
    uintptr_t words[8];
    if (scan_read(scan, &(struct iovec){(void *)chunk->start, sizeof words}, 1, words) < sizeof words) return 0;
    uintptr_t data = words[weighing->buffer_class.data % 8], size = words[weighing->buffer_class.size % 8];
    bool is_still_there = words[0] == weighing->buffer_class.table;
    return is_still_there && scan_chunk_at(scan, data) == NONE ? pages_take(&weighing->pages, data, size).own : 0;
}

/* Even a search that ran out of time has given the nearest blocks their right owners. */
static void weigh(Scan *scan, Weighing *weighing) {
    const uint64_t *counted = weighing->counted.buf;
    for (size_t at = 0; at < (size_t)weighing->counted.len / sizeof *counted; at += 3) leave_alone(scan, ~counted[at]);
    follow_from_arrays(scan);
    size_t of_tensors = follow_from_tensors(scan);
    follow_from_roots(scan, false);
    /* The tensors' other pointers come last, since many are stale. */
    size_t followed = COUNT(scan->queue, uint32_t);
    for (size_t next = 0; next < of_tensors && !scan_is_over(scan);) next += follow_next(scan, next, of_tensors);
    follow_queue(scan, followed);
    if (!column_add(&weighing->variables, COUNT(scan->regions, Region) * sizeof(Given))) return;
    enum { UNIT_BYTES = 16 };
    uint32_t *units = weighing->node_bytes.buf; /* whole numbers at first, since a large float takes in no small amount */
    for (const Chunk *chunk = ITEMS(scan->chunks, Chunk), *last = chunk + COUNT(scan->chunks, Chunk); chunk < last; chunk++) {
        if (!chunk->is_free && chunk->root == NONE) continue;
        size_t bytes = pages_take(&weighing->pages, chunk->start - 16, chunk->size + 16).own;
        if (chunk->is_buffer) bytes += take_buffer(scan, weighing, chunk);
        const Pointer *root = chunk->is_free ? NULL : &ITEMS(scan->roots, Pointer)[chunk->root];
        if (!root) {
            weighing->free_bytes += bytes;
        } else if (root->node != NONE) {
            units[root->node] = (uint32_t)Py_MIN(units[root->node] + bytes / UNIT_BYTES, UINT32_MAX);
        } else {
            Given *total = &ITEMS(weighing->variables, Given)[scan_region_at(scan, root->address) - ITEMS(scan->regions, Region)];
            *total = (Given){~root->address, total->number + bytes};
        }
    }
    for (size_t node = 0; node < (size_t)weighing->node_bytes.len / sizeof *units; node++)
        if (units[node]) memcpy(&units[node], &(float){(float)units[node] * UNIT_BYTES}, sizeof *units);
}

static void run(Scan *scan, const char *maps_path, const Py_buffer *sought, const Py_buffer *handles, const Py_buffer *nodes,
                const Py_buffer *sizes) {
    if ((scan->has_given_up = !column_reserve(&scan->window, WINDOW_BYTES + MOST_PIECES * sizeof(struct iovec)))) return;
    scan_list_regions(scan, maps_path);
    exclude_our_own(scan); /* a header that is copied into the window is no chunk */
    scan_each_chunk(scan, add_chunk);
    if (!scan->has_given_up) add_sought(scan, sought->buf, (size_t)sought->len / sizeof(Given));
    size_t queue_bytes = COUNT(scan->chunks, Chunk) * sizeof(uint32_t);
    if (scan->has_given_up |= !column_reserve(&scan->queue, queue_bytes) || !column_reserve(&scan->put_off, queue_bytes)) return;
    column_reserve(&scan->spans, SPANS * sizeof(Span));
    exclude_our_own(scan);
    find_roots(scan);
    find_nodes(scan, nodes, sizes);
    for (const Given *each = handles->buf; (char *)each < (char *)handles->buf + handles->len; each++) {
        uint32_t index = scan_chunk_at(scan, ~each->inverted_address);
        if (index != NONE) add_pointer(scan, (Pointer){0, index, (uint32_t)each->number, false, NO_ARRAY});
    }
    if (scan->weighing) return weigh(scan, scan->weighing);
    follow_from_roots(scan, false);
    follow_skipped(scan);
    follow_from_roots(scan, true);
    follow_skipped(scan);
    if (seems_to_have_lost(scan)) follow_new_memory(scan, maps_path);
}

static void write_answers_and_free(Scan *scan, const Given *sought, size_t count, char *answers) {
    for (size_t at = 0; at < count; at++) {
        Answer answer = answer_for(scan, ~sought[at].inverted_address);
        memcpy(answers + at * sizeof answer, &answer, sizeof answer);
    }
    for (Column **column = COLUMNS_OF(scan); *column; column++) column_free(*column);
}

PyObject *scan_pointers(PyObject *self, PyObject *arguments) {
    Scan scan = {.pid = getpid()};
    const char *maps_path;
    Py_buffer sought, handles, sizes, nodes;
    PyObject *addresses, *result = NULL;
    Py_ssize_t most_bytes;
    Weighing weighing = {0};
    TensorFields *fields = &weighing.tensor_fields;
    if (!PyArg_ParseTuple(arguments, "yy*y*Oy*dn|(O&y*w*y*(KKK)(KKKKKKKKK))", &maps_path, &sought, &handles, &addresses, &sizes, &scan.deadline, &most_bytes,
                          pages_parse, &weighing.pages, &weighing.counted, &weighing.node_bytes, &weighing.array_kinds,
                          &weighing.buffer_class.table, &weighing.buffer_class.data, &weighing.buffer_class.size,
                          &fields->table, &fields->storage, &fields->autograd, &fields->python_object, &fields->data,
                          &fields->gradient, &fields->graph, &fields->edges, &fields->edge_words))
        return NULL;
    if (weighing.node_bytes.buf) scan.weighing = &weighing;
    size_t count = (size_t)sought.len / sizeof(Given);
    if (!PyObject_GetBuffer(addresses, &nodes, PyBUF_STRIDES)) {
        scan.most_bytes = (size_t)Py_MAX(most_bytes, 0);
        scan.deadline += thread_seconds();
        WITHOUT_GIL(run(&scan, maps_path, &sought, &handles, &nodes, &sizes));
        PyBuffer_Release(&nodes);
        result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(count * sizeof(Answer)));
        WITHOUT_GIL(write_answers_and_free(&scan, sought.buf, result ? count : 0, result ? PyBytes_AS_STRING(result) : NULL));
    }
    if (result && scan.weighing)
        result = Py_BuildValue("NNnO", result, column_export(&weighing.variables), weighing.free_bytes, scan.has_given_up ? Py_False : Py_True);
    column_free(&weighing.variables);
    pages_release(&weighing.pages);
    PyBuffer_Release(&weighing.counted);
    PyBuffer_Release(&weighing.node_bytes);
    PyBuffer_Release(&weighing.array_kinds);
    PyBuffer_Release(&sought);
    PyBuffer_Release(&handles);
    PyBuffer_Release(&sizes);
    return result;
}

/* Only within a library, since a word that was taken for a pointer may lead into a device or a mapped file. */
PyObject *read_own_memory(PyObject *self, PyObject *arguments) {
    unsigned long long address;
    Py_ssize_t size;
    char copy[1024];
    if (!PyArg_ParseTuple(arguments, "Kn", &address, &size)) return NULL;
    struct iovec piece = {(void *)(uintptr_t)address, listed_library_at(address) ? Py_MIN((size_t)size, sizeof copy) : 0};
    return PyBytes_FromStringAndSize(copy, (Py_ssize_t)scan_read(&(Scan){.pid = getpid()}, &piece, 1, copy));
}
