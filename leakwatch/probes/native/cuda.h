/* What the files that follow torch's CUDA allocator share. */
#ifndef LEAKWATCH_CUDA_H
#define LEAKWATCH_CUDA_H

#include "recorder.h"

#pragma GCC visibility push(hidden)

/* cuda_totals.c: each device's totals by iteration. An iteration is a step or, until the first step has been counted, a
 * backward pass. Call these with the tables locked, or with the device table closed. */

#define MOST_DEVICES 64

void totals_clear(void);
/* Returns the present iteration. */
uint32_t totals_update(int device, size_t allocated, size_t reserved);
void totals_note_failure(int device, Block refused);
void totals_note_model(int device);
/* Forgets the height that the last allocation reached. */
void totals_take_back(int device, size_t bytes);
void totals_forget_sites(void);
void totals_end_backward(void);

/* cuda_events.c: each device's latest events, and those around its peak. Call these as those above. */

#define TICKS_PER_SECOND 100000
void events_clear(void);
/* Call it once the table has the change. `block` is as the table has it or had it, and otherwise has NO_SITE. */
void events_add(const Change *change, uint32_t iteration, const Block *block);
void events_end_backward(void);
/* Returns its size, or 0 unless the last event allocated a block that is no tensor's. */
size_t events_take_back_workspace(int device);
/* Call it between `table_retire_unused_sites` and `table_free_retired_sites`. */
void events_renumber_sites(void);

/* cuda_shapes.c: what each block is allocated for */

#define NO_SHAPE 0
#define CUBLAS_WORKSPACE UINT16_MAX /* in place of a shape's number */
typedef uintptr_t Word; /* an argument that is only passed on */
typedef Word EmptyFunction(Word result, const int64_t *sizes, Word count, Word, Word, Word, Word, Word);
extern EmptyFunction hook_empty, hook_empty_strided, *real_empty, *real_empty_strided;
/* A number for the shape of the tensor that this thread is making, or NO_SHAPE. */
uint16_t shape_being_made(size_t bytes);

/* cuda.c: the hooks */
void cuda_init(void);

#pragma GCC visibility pop
#endif
