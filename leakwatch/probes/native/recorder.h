/* What the flight recorder's files share. Only the functions that Python calls need the GIL. */
#ifndef LEAKWATCH_RECORDER_H
#define LEAKWATCH_RECORDER_H

#include "heap.h"

#pragma GCC visibility push(hidden)

/* record.c: a process's memory and its largest sites at one moment, as JSON */

typedef struct {
    size_t address_space, resident, anonymous;
} Sizes;

typedef struct {
    Sizes sizes;
    size_t inherited; /* the anonymous bytes that it was forked with */
    size_t older;     /* the fewest that it has had since the recording began */
    long long step;   /* negative if it is not known */
    Refusal refusal;
} Situation;

typedef struct {
    double resident, allocated;
    size_t largest;
} Total;

#define COARSE_BLOCKS ((1 << COARSE_SLOT_BITS) + COARSE_RANGES)

/* The memory for composing a record. It is allocated in advance, since none may be left when it is needed. */
typedef struct {
    Column text;
    bool has_failed;
    size_t block_count, resident; /* the latter of all its sites, once it is composed */
    Block blocks[COARSE_BLOCKS];
    Total totals[COARSE_SITES];
    uint8_t is_frame_used[COARSE_SITES / SITES_PER_FRAME / 8];
} Draft;

Sizes read_sizes(void);
double resident_share(uintptr_t address, size_t size);
bool record_compose(Draft *draft, const Sites *sites, const Situation *situation);
void record_save(const Column *text, const char *folder, const char *kind);

/* recorder.c: the thread that decides when to take a record */

extern PyTypeObject steps_type;
bool recorder_init(void);
long long followed_step(void); /* negative if none is followed; call with the tables locked */
void recorder_wake(void);
void recorder_notice_rise(double table_bytes);
void recorder_notice_refusal(const Sites *sites, Refusal refused);

#pragma GCC visibility pop
#endif
