// Keeps count of what is allocated on each device.
#define _GNU_SOURCE
#include "device.h"

#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#define MAX_DEVICES 16
#define MIB ((size_t)1 << 20)
// NVIDIA's driver hands out device memory in multiples of this.
#define GRANULE_BYTES (2 * MIB)

typedef struct {
    uintptr_t address;
    size_t bytes;
    int device;
} Allocation;

static struct {
    size_t count, total_bytes, others_bytes;
} settings;

static atomic_bool has_context[MAX_DEVICES];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;  // guards the next two
static void *allocations;                                  // a search tree, by address
static size_t allocated_bytes[MAX_DEVICES];

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static size_t read_setting(const char *variable, size_t fallback, size_t limit) {
    const char *text = getenv(variable);
    size_t value = text && *text ? strtoull(text, NULL, 10) : fallback;
    return value < limit ? value : limit;
}

// This runs during `import torch`, so later changes to the environment have no effect.
__attribute__((constructor)) static void start(void) {
    size_t total_mib = read_setting("SIMULATED_CUDA_MIB", 16384, SIZE_MAX / MIB);
    settings.total_bytes = total_mib * MIB;
    settings.others_bytes = read_setting("SIMULATED_CUDA_OTHERS_MIB", 0, total_mib) * MIB;
    settings.count = read_setting("SIMULATED_CUDA_DEVICES", 1, MAX_DEVICES);
    // A DataLoader may fork its workers while another thread is pinning memory.
    pthread_atfork(lock, unlock, unlock);
}

int device_count(void) { return (int)settings.count; }
size_t device_total_bytes(void) { return settings.total_bytes; }
void device_create_context(int device) { has_context[device] = true; }
bool device_has_context(int device) { return has_context[device]; }

static size_t room_on(int device) {
    return settings.total_bytes - settings.others_bytes - allocated_bytes[device];
}

size_t device_free_bytes(int device) {
    lock();
    size_t bytes = room_on(device);
    unlock();
    return bytes;
}

// Ranges that overlap compare equal, so any address inside an allocation finds it.
static int compare(const void *left, const void *right) {
    const Allocation *a = left, *b = right;
    if (a->address + a->bytes <= b->address) return -1;
    return b->address + b->bytes <= a->address;
}

static Allocation *find(const void *address) {
    Allocation key = {.address = (uintptr_t)address, .bytes = 1};
    Allocation **node = tfind(&key, &allocations, compare);
    return node ? *node : NULL;
}

// Pinned memory is resident and counts as shared, as it does under the real driver. Device memory
// is only a range of addresses: it costs the host nothing, and to touch it is a crash.
static void *map(int device, size_t bytes) {
    int access = device == HOST ? PROT_READ | PROT_WRITE : PROT_NONE;
    int flags = device == HOST ? MAP_SHARED | MAP_POPULATE : MAP_PRIVATE | MAP_NORESERVE;
    void *address = mmap(NULL, bytes, access, flags | MAP_ANONYMOUS, -1, 0);
    return address == MAP_FAILED ? NULL : address;
}

void *device_allocate(int device, size_t bytes) {
    if (device != HOST) bytes += -bytes % GRANULE_BYTES;
    lock();
    void *address = device == HOST || bytes <= room_on(device) ? map(device, bytes) : NULL;
    if (address) {
        Allocation *allocation = malloc(sizeof *allocation);
        if (!allocation) abort();
        *allocation = (Allocation){(uintptr_t)address, bytes, device};
        if (!tsearch(allocation, &allocations, compare)) abort();
        if (device != HOST) allocated_bytes[device] += bytes;
    }
    unlock();
    return address;
}

void device_release(void *address) {
    lock();
    Allocation *allocation = find(address);
    if (allocation) {
        tdelete(allocation, &allocations, compare);
        if (allocation->device != HOST) allocated_bytes[allocation->device] -= allocation->bytes;
        munmap((void *)allocation->address, allocation->bytes);
        free(allocation);
    }
    unlock();
}

bool device_find_owner(const void *address, int *device) {
    lock();
    const Allocation *allocation = find(address);
    if (allocation) *device = allocation->device;
    unlock();
    return allocation != NULL;
}
