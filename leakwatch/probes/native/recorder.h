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
    long long step;   /* negative if it is not known */
} Situation;

Sizes read_sizes(void);
double resident_share(uintptr_t address, size_t size);
bool record_compose(Column *text, const Situation *situation);
void record_save(const Column *text, const char *folder, const char *kind);

/* recorder.c: the thread that decides when to take a record */

extern PyTypeObject steps_type;
bool recorder_init(void);
long long followed_step(void); /* negative if none is followed; call with the tables locked */
void recorder_notice_rise(double ledger_bytes);
void recorder_notice_refusal(void);
PyObject *start_recording(PyObject *self, PyObject *arguments);
PyObject *stop_recording(PyObject *self, PyObject *unused);
PyObject *keep_records(PyObject *self, PyObject *arguments);
PyObject *follow_steps(PyObject *self, PyObject *steps);
PyObject *record_now(PyObject *self, PyObject *unused);
PyObject *record_of_peak(PyObject *self, PyObject *above);

#pragma GCC visibility pop
#endif
