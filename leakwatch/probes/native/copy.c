/* Copies the graph of Python's objects into plain arrays, without releasing the GIL. It goes breadth first from the
 * user's roots, so that a copy which is cut short has the part that matters. */
#include "copy.h"

/* Exported by every supported version, but declared in an internal header since 3.13. */
PyAPI_FUNC(Py_ssize_t) _PyDict_SizeOf(PyDictObject *dict);

#define MOST_TYPES (1u << (TYPE_BITS - 1))
/* The set of objects already seen is a bitmap with one bit per 16 bytes, split into a leaf per MiB. */
#define LEAF_SHIFT 20
#define LEAF_BYTES (1u << (LEAF_SHIFT - 4 - 3))
/* Longer containers are copied last, so that a data set cannot use up the time. */
#define LONG_CONTAINER 100000
#define LARGE_BUFFER_BYTES (256 * 1024)
#define CONTAINERS (Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS)
#define MOST_POINTER_WORDS 16
/* Millions of objects may point to one block, but its owner is among the first. */
#define MOST_POINTERS_TO_BLOCK 16
/* Frames of one function beyond this many, in a deep stack or across threads, count as repeats. */
#define MOST_FRAMES_OF_CODE 64
/* So many ints that look like addresses are a data set, and no handles. */
#define MOST_HANDLES (1 << 17)

static bool give_up(Copy *copy) { return copy->is_cut_short = true; }

/* The copy's peak size. The tables are freed before the analysis begins, so only the larger counts. */
static size_t bytes_at_peak(const Copy *copy) {
    size_t tables = copy->tables.capacity + copy->leaves.capacity, analysis = COUNT(copy->nodes, Node) * ANALYSIS_BYTES;
    return copy->nodes.size + copy->edges.size + copy->blocks.size + copy->buffers.size + copy->rows * ROW_BYTES + Py_MAX(tables, analysis);
}

static bool must_stop(Copy *copy) {
    if (bytes_at_peak(copy) > copy->most_bytes || thread_seconds() + (double)copy->rows * ROW_SECONDS > copy->deadline)
        give_up(copy);
    return copy->is_cut_short;
}

static inline bool is_over(Copy *copy) { return ++copy->visits % ITERATIONS_PER_CLOCK_READ ? copy->is_cut_short : must_stop(copy); }

static void *add_row(Copy *copy, Column *column, size_t size) {
    copy->rows++;
    return column_add(column, size);
}

static inline size_t directory_slot(const Copy *copy, uint32_t number) {
    size_t slot = spread(number) >> (64 - DIRECTORY_BITS);
    while (copy->table->directory[slot].leaf && copy->table->directory[slot].number != number)
        slot = (slot + 1) % (1 << DIRECTORY_BITS);
    return slot;
}

static inline char *leaf_at(const Copy *copy, size_t slot) {
    return copy->leaves.data + (size_t)(copy->table->directory[slot].leaf - 1) * LEAF_BYTES;
}

static inline size_t bit_of(uintptr_t address) { return address % (1 << LEAF_SHIFT) >> 4; }

static bool was_seen(const Copy *copy, uintptr_t address) {
    size_t slot = directory_slot(copy, (uint32_t)(address >> LEAF_SHIFT)), bit = bit_of(address);
    return copy->table->directory[slot].leaf && leaf_at(copy, slot)[bit / 8] >> bit % 8 & 1;
}

/* Returns true the first time that an address is given. */
static bool mark_seen(Copy *copy, uintptr_t address) {
    uint32_t number = (uint32_t)(address >> LEAF_SHIFT);
    size_t slot = directory_slot(copy, number), bit = bit_of(address);
    if (UNLIKELY(!copy->table->directory[slot].leaf)) {
        bool is_full = copy->leaves.size / LEAF_BYTES > (1 << DIRECTORY_BITS) / 2;
        if (is_full || !column_add(&copy->leaves, LEAF_BYTES)) return !give_up(copy);
        copy->table->directory[slot].number = number;
        copy->table->directory[slot].leaf = (uint32_t)(copy->leaves.size / LEAF_BYTES);
    }
    char *byte = leaf_at(copy, slot) + bit / 8;
    bool is_new = !(*byte >> bit % 8 & 1);
    *byte |= (char)(1 << bit % 8);
    return is_new;
}

static Type describe(const Copy *copy, PyTypeObject *type) {
    Type described = {type, layout_of(&copy->layouts, type), false, 0, 0};
    described.is_plain = described.layout && described.layout->kind == PLAIN_VALUE && !PyType_IS_GC(type);
    described.header_bytes = header_bytes_of(type);
    if (!type->tp_itemsize && !described.is_plain && type != &PyFunction_Type)
        described.pointer_words = (uint8_t)Py_MIN(type->tp_basicsize / 8, MOST_POINTER_WORDS);
    return described;
}

inline uint32_t copy_number_type(Copy *copy, PyTypeObject *type) {
    size_t slot = spread((uintptr_t)type) >> (64 - TYPE_BITS);
    for (; copy->table->types[slot]; slot = (slot + 1) % (1 << TYPE_BITS))
        if (ITEMS(copy->types, Type)[copy->table->types[slot] - 1].type == type)
            return copy->table->types[slot] - 1;
    Type *added = COUNT(copy->types, Type) < MOST_TYPES ? add_row(copy, &copy->types, sizeof *added) : NULL;
    if (!added) return !give_up(copy);
    copy->rows += type->tp_mro ? (size_t)PyTuple_GET_SIZE(type->tp_mro) : 0;
    *added = describe(copy, type);
    copy->table->types[slot] = (uint32_t)COUNT(copy->types, Type);
    return copy->table->types[slot] - 1;
}

static size_t sample_cell(uintptr_t address) { return (address >> 4) % (1 << SAMPLE_FILTER_BITS); }

static inline const Block *sample_at(const Copy *copy, uintptr_t address) {
    size_t cell = sample_cell(address);
    if (!address || address % 8 || !(copy->table->sampled[cell / 8] >> cell % 8 & 1)) return NULL;
    return bsearch(&(Block){.address = address}, copy->blocks.data, COUNT(copy->blocks, Block),
                   sizeof(Block), by_address);
}

static inline void note_sample(Copy *copy, size_t node, uintptr_t address, bool is_the_object) {
    const Block *block = sample_at(copy, address);
    if (!block) return;
    uint32_t number = (uint32_t)(block - ITEMS(copy->blocks, Block));
    if (!is_the_object && copy->table->pointers_to_block[number] == MOST_POINTERS_TO_BLOCK) return;
    copy->table->pointers_to_block[number] += !is_the_object;
    Hit *hit = add_row(copy, &copy->hits, sizeof *hit);
    if (hit) *hit = (Hit){number, (uint32_t)node, is_the_object};
}

/* A string's class gives the size of its largest form, which few strings have. */
static Py_ssize_t fixed_bytes(PyObject *object) {
    if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_COMPACT(object)) return Py_TYPE(object)->tp_basicsize;
    return 1 + (Py_ssize_t)(PyUnicode_IS_COMPACT_ASCII(object) ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject));
}

/* Python's allocator rounds a block up to this. */
static size_t as_allocated(size_t bytes) { return (bytes + 15) / 16 * 16; }

/* The size of the object itself, and of a container's table of entries. */
static size_t own_bytes(PyObject *object, const Type *type, const Figures *figures) {
    size_t bytes = type->header_bytes + (size_t)type->type->tp_basicsize;
    if (PyList_Check(object)) return bytes + 8 * (size_t)Py_MAX(((PyListObject *)object)->allocated, 0);
    if (PyDict_Check(object)) return type->header_bytes; /* `expand_one` adds the rest */
    if (figures->length <= 0) return bytes;
    if (PyAnySet_Check(object)) return bytes + (((PySetObject *)object)->mask < PySet_MINSIZE ? 0 : sizeof(setentry) * (size_t)(((PySetObject *)object)->mask + 1));
    if (type->layout && type->layout->kind == TYPED_ARRAY) return bytes + (size_t)(figures->length * typed_array_item_bytes(object));
    return bytes + (size_t)figures->length * 8;
}

static inline size_t counted(Copy *copy, const void *address, size_t bytes) {
    return copy->pages.flags.buf ? pages_take(&copy->pages, (uintptr_t)address, bytes).own : bytes;
}

/* Something that lies elsewhere, such as a table of entries, counts if the page at that address does. */
static size_t counted_like(Copy *copy, const void *address, size_t bytes) { return counted(copy, address, 1) * bytes; }

/* What the kernel counts of an object and its buffer. */
static size_t counted_bytes(Copy *copy, PyObject *object, const Type *type, const Figures *figures, bool owns_buffer) {
    size_t bytes = own_bytes(object, type, figures), buffer = owns_buffer ? (size_t)figures->buffer_bytes : 0;
    if (type->is_plain || PyTuple_Check(object)) return counted(copy, object, as_allocated(bytes + buffer));
    if (PyList_Check(object)) {
        size_t items = bytes - type->header_bytes - (size_t)type->type->tp_basicsize;
        return counted_like(copy, object, as_allocated(bytes - items)) + counted(copy, ((PyListObject *)object)->ob_item, items);
    }
    if (!figures->data) return counted_like(copy, object, as_allocated(bytes + buffer));
    PageBytes taken = pages_take(&copy->pages, figures->data, figures->on_device ? 0 : buffer + figures->borrowed_bytes);
    if (taken.own || taken.shared) {
        Buffer *row = taken.shared ? add_row(copy, &copy->shared, sizeof *row) : column_add(&copy->buffers, sizeof *row);
        if (row) *row = (Buffer){~figures->data, COUNT(copy->nodes, Node) - 1, taken.shared};
    }
    return counted_like(copy, object, bytes) + taken.own + taken.shared;
}

static Node *add_bare_node(Copy *copy, void *address, uint32_t type) {
    Node *node = column_add(&copy->nodes, sizeof *node);
    if (node) *node = (Node){.address = (uintptr_t)address, .type = (uint16_t)type};
    else give_up(copy);
    return node;
}

typedef struct {
    PyObject *container;
    Py_ssize_t length;
} Postponed;

static void add_node(Copy *copy, PyObject *object, bool may_postpone) {
    uint32_t number = copy_number_type(copy, Py_TYPE(object));
    if (!number) return;
    const Type *type = &ITEMS(copy->types, Type)[number];
    Figures figures = figures_of(object, type->layout);
    if (may_postpone && figures.length > LONG_CONTAINER) {
        Postponed *later = column_add(&copy->postponed, sizeof *later);
        if (later) *later = (Postponed){object, figures.length};
        else give_up(copy);
        return;
    }
    Node *node = add_bare_node(copy, object, number);
    if (!node) return;
    /* Tensors that share a storage count it once. */
    bool owns_buffer = figures.buffer_bytes > 0 && (!figures.storage || mark_seen(copy, figures.storage));
    node->bytes = (float)(copy->pages.flags.buf ? counted_bytes(copy, object, type, &figures, owns_buffer)
                                                : own_bytes(object, type, &figures) + (owns_buffer ? (size_t)figures.buffer_bytes : 0));
    node->references = Py_MIN(Py_REFCNT(object), 0xFFFFFF) & 0xFFFFFF;
    node->length = (uint32_t)Py_MIN(Py_MAX(figures.length, 0), UINT32_MAX);
    node->flags = (uint8_t)((figures.capacity >= 0) * CAPPED | figures.has_graph * HAS_GRAPH | figures.on_device * ON_DEVICE |
                            (figures.buffer_bytes >= LARGE_BUFFER_BYTES) * LARGE_BUFFER);
    note_sample(copy, COUNT(copy->nodes, Node) - 1, (uintptr_t)object - type->header_bytes, true);
    if (figures.data) note_sample(copy, COUNT(copy->nodes, Node) - 1, figures.data, false);
    DeviceTensor *tensor = figures.is_for_device ? add_row(copy, &copy->device_tensors, sizeof *tensor) : NULL;
    if (tensor) *tensor = device_tensor_of(object, type->layout, (uint32_t)COUNT(copy->nodes, Node) - 1);
}

/* The bytes to charge to the referrers of an object that needs no node, or -1 if it needs a node. */
static inline Py_ssize_t bytes_to_share(Copy *copy, PyObject *object) {
    uint32_t number = copy_number_type(copy, Py_TYPE(object));
    const Type *type = &ITEMS(copy->types, Type)[number];
    /* A class that is written in C is never freed and never grows. */
    if (type->type && PyType_FastSubclass(type->type, Py_TPFLAGS_TYPE_SUBCLASS))
        return ((PyTypeObject *)object)->tp_flags & Py_TPFLAGS_HEAPTYPE ? -1 : 0;
    if (!type->is_plain) return -1;
    Py_ssize_t bytes = Py_MAX(figures_of(object, type->layout).buffer_bytes, 0);
    return bytes >= LARGE_BUFFER_BYTES || sample_at(copy, (uintptr_t)object) ? -1 : bytes + fixed_bytes(object);
}

/* malloc's blocks are aligned, and lie in the main heap or among the mappings, which are far higher. */
static void note_handle(Copy *copy, const Reference *reference) {
    int overflow;
    uintptr_t value = (uintptr_t)PyLong_AsLongLongAndOverflow(reference->child, &overflow);
    bool is_plausible = value % 16 == 0 && value >> 22 && (value < copy->heap_end || value >> 38) && !(value >> 48);
    Handle *handle = is_plausible && COUNT(copy->handles, Handle) < MOST_HANDLES ? column_add(&copy->handles, sizeof *handle) : NULL;
    if (handle) *handle = (Handle){~value, reference->parent};
}

/* The sum is kept apart until it is whole: a float that has reached a gigabyte does not change when 50 is added. */
static void settle_absorbed(Copy *copy) {
    if (copy->absorbed_bytes) ITEMS(copy->nodes, Node)[copy->absorbing].bytes += (float)copy->absorbed_bytes;
    copy->absorbed_bytes = 0;
}

/* If the child needs no node, charges its parent an equal share of its bytes and returns true. */
static inline bool absorb(Copy *copy, const Reference *reference) {
    Py_ssize_t bytes = bytes_to_share(copy, reference->child);
    if (PyLong_CheckExact(reference->child)) note_handle(copy, reference);
    if (bytes <= 0) return bytes == 0;
    size_t whole = copy->pages.flags.buf ? counted_like(copy, reference->child, as_allocated((size_t)bytes)) : (size_t)bytes;
    if (reference->parent != copy->absorbing) settle_absorbed(copy);
    copy->absorbing = reference->parent;
    copy->absorbed_bytes += (double)whole / (double)Py_REFCNT(reference->child);
    return true;
}

static void start_edges_up_to(Copy *copy, size_t count) {
    while (copy->with_edges < count)
        ITEMS(copy->nodes, Node)[copy->with_edges++].first_edge = (uint32_t)COUNT(copy->edges, Edge);
}

static void write_batch(Copy *copy) {
    for (const Reference *each = copy->batch; each < copy->batch + copy->batched; each++) {
        /* Prefetch from the collector's header to the end of a string's header. */
        __builtin_prefetch((void *)((uintptr_t)each[AHEAD].child - 16));
        __builtin_prefetch((void *)((uintptr_t)each[AHEAD].child + 32));
        start_edges_up_to(copy, each->parent + 1);
        if (ITEMS(copy->nodes, Node)[each->parent].type != TEMPORARIES_TYPE) {
            if (absorb(copy, each)) continue;
            bool comes_by_itself = copy->follows_lists && PyObject_GC_IsTracked(each->child);
            if (!comes_by_itself && mark_seen(copy, (uintptr_t)each->child)) add_node(copy, each->child, true);
        }
        Edge *edge = column_add(&copy->edges, sizeof *edge);
        if (edge) edge->unresolved = (uint64_t)(uintptr_t)each->child << 16 | each->position;
        else give_up(copy);
    }
    copy->batched = 0;
}

static int add_reference(PyObject *child, Py_ssize_t position, PyObject *key, void *context) {
    Copy *copy = context;
    if (copy->is_cut_short) return 1; /* an extension's `tp_traverse` may ignore our request to stop */
    if (key == copy->self_name) ITEMS(copy->nodes, Node)[copy->expanded].flags |= LIKE_LOCALS;
    if (position == NAME_POSITION && !copy->weighs_names && !sample_at(copy, (uintptr_t)child)) return 0;
    position = position < 0 ? NO_POSITION : Py_MIN(position, NO_POSITION);
    copy->batch[copy->batched++] = (Reference){child, (uint32_t)copy->expanded, (uint32_t)position};
    __builtin_prefetch(child, 0, 2);
    if (copy->batched == BATCH) write_batch(copy);
    return is_over(copy);
}

static void prefetch_ahead(const Copy *copy) {
    const Node *near = ITEMS(copy->nodes, Node) + copy->expanded + AHEAD / 2, *far = near + AHEAD / 2;
    if (copy->expanded + AHEAD >= COUNT(copy->nodes, Node)) return;
    for (int line = -1; line < 3; line++) __builtin_prefetch((char *)(uintptr_t)far->address + (line < 0 ? -16 : 60 * line));
    PyObject *object = (PyObject *)(uintptr_t)near->address;
    PyTypeObject *type = ITEMS(copy->types, Type)[near->type].type;
    char *entries = type == &PyDict_Type ? (char *)((PyDictObject *)object)->ma_keys
                    : type == &PyList_Type ? (char *)((PyListObject *)object)->ob_item : NULL;
    for (uint32_t line = 0; entries && line < Py_MIN(2 + near->length / 4, 6); line++) __builtin_prefetch(entries + 64 * line);
}

static void expand_object(Copy *copy, PyObject *object, bool is_from_lists, const Layout *layout) {
    __attribute__((unused)) size_t before = copy->visits;
    each_child(object, is_from_lists, layout, add_reference, copy);
#if PY_VERSION_HEX >= 0x030B0000
    /* Such an instance has no dict, but an array with a word for each attribute and two more. */
    if (copy->pages.flags.buf && Py_TYPE(object)->tp_flags & Py_TPFLAGS_MANAGED_DICT && !PyType_FastSubclass(Py_TYPE(object), CONTAINERS))
        ITEMS(copy->nodes, Node)[copy->expanded].bytes += (float)counted_like(copy, object, as_allocated(8 * Py_MIN(copy->visits - before + 1, 32)));
#endif
}

static void expand_one(Copy *copy) {
    Node *node = &ITEMS(copy->nodes, Node)[copy->expanded];
    void *object = (void *)(uintptr_t)node->address;
    const Type *type = &ITEMS(copy->types, Type)[node->type];
    if (node->type >= FIRST_REAL_TYPE && PyDict_Check(object))
        node->bytes += (float)counted_like(copy, ((PyDictObject *)object)->ma_keys, (size_t)_PyDict_SizeOf(object));
    for (int word = 2; word < type->pointer_words; word++)
        note_sample(copy, copy->expanded, ((uintptr_t *)object)[word], false);
    if (node->type == LOCALS_TYPE) frame_each_local(object, add_reference, copy);
    else if (node->type == TEMPORARIES_TYPE) frame_each_temporary(object, add_reference, copy);
    else expand_object(copy, object, node->flags & FROM_LISTS, type->layout);
}

/* Writes the edges of every node that has none yet, and then of the nodes that those edges reach. */
static void expand(Copy *copy) {
    while (copy->expanded < COUNT(copy->nodes, Node) && !is_over(copy)) {
        prefetch_ahead(copy);
        expand_one(copy);
        if (++copy->expanded == COUNT(copy->nodes, Node)) write_batch(copy);
    }
    write_batch(copy);
}

static Root *add_root(Copy *copy, RootKind kind) {
    Root *root = add_row(copy, &copy->roots, sizeof *root);
    if (root) *root = (Root){.kind = kind, .node = UINT32_MAX};
    else give_up(copy);
    return root;
}

static void add_namespace(Copy *copy, Root *root, PyObject *namespace) {
    size_t count = COUNT(copy->nodes, Node);
    add_node(copy, namespace, false);
    if (COUNT(copy->nodes, Node) == count) return;
    root->node = (uint32_t)count;
    if (root->kind == MODULE_ROOT) ITEMS(copy->nodes, Node)[count].flags |= MODULE_GLOBALS;
}

/* Code that is run by exec, or was sent by cloudpickle, has globals that belong to no module. Their root is the
 * outermost frame that has them, since that frame will last longest. */
static void add_frames_globals(Copy *copy, const FramePlace *place) {
    uint32_t *number = &copy->table->root_of_globals[spread((uintptr_t)place->globals) >> (64 - GLOBALS_BITS)];
    Root *root = mark_seen(copy, (uintptr_t)place->globals) ? add_root(copy, GLOBALS_ROOT) : NULL;
    if (root) {
        *number = (uint32_t)COUNT(copy->roots, Root);
        root->place = *place;
        add_namespace(copy, root, place->globals);
    } else if (*number) {
        root = &ITEMS(copy->roots, Root)[*number - 1];
        if (root->place.globals == place->globals && root->place.thread == place->thread) root->place = *place;
    }
}

static void add_frames_roots(Copy *copy, const FramePlace *place) {
    for (RootKind kind = LOCALS_ROOT; kind <= TEMPORARIES_ROOT; kind++) {
        Root *root = add_root(copy, kind);
        if (!root) return;
        copy->rows++; /* its row has three names, and so costs double */
        root->place = *place;
        if (add_bare_node(copy, place->frame, kind == LOCALS_ROOT ? LOCALS_TYPE : TEMPORARIES_TYPE))
            root->node = (uint32_t)COUNT(copy->nodes, Node) - 1;
    }
}

/* Counts a frame of this function. Returns true if the frame is a repeat. */
static bool count_frame(Copy *copy, const FramePlace *place) {
    uint8_t *count = &copy->table->frames_of_code[spread((uintptr_t)place->code) >> (64 - CODE_BITS)];
    if (*count == MOST_FRAMES_OF_CODE) return true;
    ++*count;
    return false;
}

static int add_frame(const FramePlace *place, void *context) {
    Copy *copy = context;
    copy->has_own_frames |= place->thread == PyThread_get_thread_ident();
    if (count_frame(copy, place)) copy->has_repeats = true;
    else add_frames_roots(copy, place);
    add_frames_globals(copy, place);
    return is_over(copy);
}

static int is_new_node(PyObject *child, Py_ssize_t position, PyObject *key, void *context) {
    Copy *copy = context;
    return is_over(copy) || (!was_seen(copy, (uintptr_t)child) && bytes_to_share(copy, child) < 0);
}

/* Repeats are copied after all other names, and only if they hold something that was not yet seen. */
static int add_repeat(const FramePlace *place, void *context) {
    Copy *copy = context;
    if (count_frame(copy, place) && frame_each_local(place->frame, is_new_node, copy)) {
        add_frames_roots(copy, place);
        expand(copy);
    }
    return is_over(copy);
}

static void claim_module(Copy *copy, PyObject *modules, PyObject *name) {
    PyObject *namespace = module_namespace(modules, name);
    Root *root = namespace && mark_seen(copy, (uintptr_t)namespace) ? add_root(copy, MODULE_ROOT) : NULL;
    if (root) root->module_name = name;
}

static void add_modules(Copy *copy, PyObject *modules, size_t first, size_t end) {
    for (size_t at = first; at < end && !is_over(copy); at++) {
        Root *root = &ITEMS(copy->roots, Root)[at];
        add_namespace(copy, root, module_namespace(modules, root->module_name));
    }
}

static int longest_first(const void *first, const void *second) {
    Py_ssize_t a = ((const Postponed *)first)->length, b = ((const Postponed *)second)->length;
    return (a < b) - (a > b);
}

/* Copies the long containers, shortest first. If time runs out, the rest still get a node and a length. */
static void add_postponed(Copy *copy) {
    for (size_t sorted = 0, count; (count = COUNT(copy->postponed, Postponed)); sorted = count - 1) {
        if (count != sorted && !must_stop(copy)) qsort(copy->postponed.data, count, sizeof(Postponed), longest_first);
        copy->postponed.size -= sizeof(Postponed);
        add_node(copy, ITEMS(copy->postponed, Postponed)[count - 1].container, false);
        expand(copy);
    }
}

static int add_unreached(PyObject *object, void *context) {
    Copy *copy = context;
    size_t count = COUNT(copy->nodes, Node);
    if (mark_seen(copy, (uintptr_t)object)) add_node(copy, object, false);
    if (COUNT(copy->nodes, Node) > count) ITEMS(copy->nodes, Node)[count].flags |= FROM_LISTS;
    if (COUNT(copy->nodes, Node) - copy->expanded >= BATCH / 8) expand(copy); /* while still in cache */
    return is_over(copy);
}

/* A Shell sort. `qsort` would leave the addresses behind in malloc's heap, and so mislead a scan for pointers. */
static void sort_by_address(Block *blocks, size_t count) {
    for (size_t gap = count; gap > 1;) {
        gap = gap < 5 ? 1 : (5 * gap - 1) / 11;
        for (size_t next = gap, at; next < count; next++) {
            Block block = blocks[next];
            for (at = next; at >= gap && blocks[at - gap].address > block.address; at -= gap) blocks[at] = blocks[at - gap];
            blocks[at] = block;
        }
    }
}

void copy_take(Copy *copy, PyObject *modules, PyObject *users) {
    copy->heap_end = (uintptr_t)sbrk(0);
    size_t count = table_copy_blocks(copy->samples, ITEMS(copy->blocks, Block), 2 * MAX_BLOCKS);
    copy->blocks.size = count * sizeof(Block);
    column_reserve(&copy->blocks, copy->blocks.size); /* unmaps the unused part */
    sort_by_address(ITEMS(copy->blocks, Block), count);
    for (size_t at = 0; at < count; at++) {
        size_t cell = sample_cell(ITEMS(copy->blocks, Block)[at].address);
        copy->table->sampled[cell / 8] |= (uint8_t)(1 << cell % 8);
    }
    /* Mark every module's globals first, or a function would lead from the user's roots into a library's. */
    PyObject *name, *module;
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(users); at++)
        claim_module(copy, modules, PyList_GET_ITEM(users, at));
    size_t user_count = COUNT(copy->roots, Root);
    for (Py_ssize_t next = 0; PyDict_Next(modules, &next, &name, &module);)
        claim_module(copy, modules, name);
    size_t module_count = COUNT(copy->roots, Root);

    copy->weighs_names = copy->pages.flags.buf;
    add_modules(copy, modules, 0, user_count);
    each_frame(add_frame, copy);
    expand(copy);
    copy->weighs_names = false;
    if (!copy->is_users_only) add_modules(copy, modules, user_count, module_count);
    if (copy->has_repeats || copy->postponed.size) expand(copy);
    memset(copy->table->frames_of_code, 0, sizeof copy->table->frames_of_code);
    if (copy->has_repeats && !copy->is_cut_short) each_frame(add_repeat, copy);
    copy->weighs_names = copy->pages.flags.buf;
    add_postponed(copy);
    copy->weighs_names = false;
    /* Take the rest in the collector's order, which is close to their order in memory and so much faster. */
    copy->follows_lists = true;
    if (!copy->is_cut_short && !copy->is_users_only) each_tracked(add_unreached, copy);
    expand(copy);
    add_postponed(copy);
    start_edges_up_to(copy, COUNT(copy->nodes, Node));
    settle_absorbed(copy);
    /* A thread that native code starts joins the thread list without the GIL, and can briefly hide the others. Mark the
     * copy as incomplete, or what their frames hold would look lost. */
    if (!copy->has_own_frames) give_up(copy);
}
