/* Each device's totals, turn by turn. A leak can fill a device between two of the watch's readings,
 * so the floor of every turn is noted as the allocator works. */
#include "cuda.h"

#define MOST_FLOORS 32

typedef struct {
    uint64_t turn, bytes;
} Floor;

typedef struct {
    uint32_t count;
    Floor items[MOST_FLOORS];
} Floors;

typedef struct {
    bool is_used, has_failed; /* the second in this turn, whose height is then not one that fitted */
    bool has_run_a_model; /* lately, as the next two are: since the last reading */
    size_t lowest_lately, highest_lately;
    uint32_t refused_site;
    size_t allocated, reserved;
    size_t highest, highest_in_turn, highest_survived;
    long long highest_step;
    Floor floor;           /* of this turn so far */
    Floors latest, spread; /* of the last turns, and of equal stretches of them all */
    uint64_t stretch;
} Book;

static Book books[MOST_DEVICES];
static uint32_t turn, turns_with_steps;
static long long last_step;
static bool has_begun;

void books_clear(void) {
    for (Book *book = books; book < books + MOST_DEVICES; book++)
        if (book->is_used) *book = (Book){0};
    turn = turns_with_steps = 0;
    has_begun = false;
}

static void add_to_latest(Floors *floors, Floor floor) {
    if (floors->count == MOST_FLOORS) memmove(floors->items, floors->items + 1, --floors->count * sizeof floor);
    floors->items[floors->count++] = floor;
}

static Floor lower(Floor first, Floor second) { return (Floor){first.turn, Py_MIN(first.bytes, second.bytes)}; }

static void add_to_spread(Book *book, Floor floor) {
    Floors *floors = &book->spread;
    if (floors->count == MOST_FLOORS) {
        floors->count /= 2;
        for (uint32_t at = 0; at < floors->count; at++) floors->items[at] = lower(floors->items[2 * at], floors->items[2 * at + 1]);
        book->stretch *= 2;
    }
    Floor *last = floors->items + floors->count - !!floors->count;
    if (floors->count && floor.turn < last->turn + book->stretch) *last = lower(*last, floor);
    else floors->items[floors->count++] = floor;
}

static void close_turn(Book *book) {
    add_to_latest(&book->latest, book->floor);
    add_to_spread(book, book->floor);
    if (!book->has_failed) book->highest_survived = Py_MAX(book->highest_survived, book->highest_in_turn);
    book->has_failed = false;
    book->floor = (Floor){turn, book->highest_in_turn = book->allocated};
}

uint32_t books_enter(int device, size_t allocated, size_t reserved) {
    long long step = followed_step();
    if (UNLIKELY(step != last_step) && has_begun) turn++, turns_with_steps++;
    last_step = step;
    has_begun = true;
    Book *book = &books[device];
    if (UNLIKELY(!book->is_used)) *book = (Book){.is_used = true, .lowest_lately = allocated, .floor = {turn, allocated}, .stretch = 1};
    if (UNLIKELY(book->floor.turn != turn)) close_turn(book);
    if (allocated > book->allocated) book->highest_lately = Py_MAX(book->highest_lately, allocated);
    book->allocated = allocated;
    book->reserved = reserved;
    book->floor.bytes = Py_MIN(book->floor.bytes, allocated);
    book->lowest_lately = Py_MIN(book->lowest_lately, allocated);
    book->highest_in_turn = Py_MAX(book->highest_in_turn, allocated);
    if (allocated > book->highest) book->highest = allocated, book->highest_step = step;
    return turn;
}

void books_refuse(int device, uint32_t site) {
    books[device].has_failed = true;
    books[device].highest_lately = 0;
    books[device].refused_site = site;
}

void books_note_model(int device) { books[device].has_run_a_model = true; }

void books_forget_sites(void) {
    for (Book *book = books; book < books + MOST_DEVICES; book++) book->refused_site = NO_SITE;
}

void books_end_backward(void) { turn += !turns_with_steps; }

static PyObject *floors_row(const Floors *floors, Floor newest) {
    Floor items[MOST_FLOORS + 1];
    memcpy(items, floors->items, floors->count * sizeof newest);
    items[floors->count] = newest;
    return PyBytes_FromStringAndSize((char *)items, (floors->count + 1) * sizeof newest);
}

PyObject *device_books(PyObject *self, PyObject *starts_anew) {
    PyObject *rows = PyList_New(0);
    for (int device = 0; rows && device < MOST_DEVICES; device++) {
        if (!LOAD(books[device].is_used)) continue;
        table_lock();
        Book book = books[device];
        uint32_t now = turn, made = turns_with_steps ? turns_with_steps : turn;
        bool is_open = device_table.slots;
        if (starts_anew == Py_True) {
            books[device].lowest_lately = book.allocated;
            books[device].highest_lately = books[device].has_run_a_model = 0;
        }
        table_unlock();
        if (is_open && !append_new(rows, Py_BuildValue("innnLnnNnIINNl", device, book.allocated, book.reserved, book.highest,
                                                       book.highest_step, book.lowest_lately, book.highest_lately,
                                                       PyBool_FromLong(book.has_run_a_model), book.highest_survived, now, made,
                                                       floors_row(&book.latest, book.floor), floors_row(&book.spread, book.floor),
                                                       book.has_failed && book.refused_site != NO_SITE ? (long)book.refused_site : -1L)))
            Py_CLEAR(rows);
    }
    return rows;
}
