/* What stepping.c shares with lost_references.c. */
#ifndef LEAKWATCH_STEPPING_H
#define LEAKWATCH_STEPPING_H

#include "heap.h"

#pragma GCC visibility push(hidden)

/* The number, from 1, of the call that the main thread is in or has just made; 0 if there is no room. */
uint16_t this_call(void);

/* lost_references.c: the calls in which new objects gain references that nothing in Python accounts for */

bool lost_references_start(const Py_buffer *types, const Layouts *layouts);
void lost_references_note_block(void *block, size_t size, bool is_blamed);
/* `has_gap` means that calls were missed since the last scan. Unless `is_thorough`, it searches for references only if
 * a reference count has changed. It runs on the program's thread, so it returns false rather than wait for the tables'
 * lock. */
bool lost_references_scan(bool has_gap, bool is_thorough);
PyObject *lost_references_rows(void);
void lost_references_end(void);

#pragma GCC visibility pop
#endif
