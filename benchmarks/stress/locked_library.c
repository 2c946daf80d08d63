/* A library that is as hard on a guest as jemalloc is: its threads allocate while they hold its lock,
 * and its fork handler takes that lock. It also has helpers that must run without the GIL. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define LARGE_BYTES (1 << 20) /* the flight recorder notes every block of this size */
#define SMALL_BLOCKS 32
#define MOST_REST_MICROSECONDS 2000

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void take_lock(void) { pthread_mutex_lock(&lock); }
static void release_lock(void) { pthread_mutex_unlock(&lock); }

void register_fork_handler(void) { pthread_atfork(take_lock, release_lock, release_lock); }

static void allocate(unsigned *seed) {
    void *volatile blocks[SMALL_BLOCKS];
    for (int at = 0; at < SMALL_BLOCKS; at++) blocks[at] = malloc(1 + rand_r(seed) % 20000);
    blocks[0] = realloc(blocks[0], LARGE_BYTES);
    void *pages = mmap(NULL, LARGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!blocks[0] || pages == MAP_FAILED) abort();
    munmap(pages, LARGE_BYTES);
    for (int at = 0; at < SMALL_BLOCKS; at++) free(blocks[at]);
}

static void *allocate_for_ever(void *first_seed) {
    for (unsigned seed = (unsigned)(size_t)first_seed;;) {
        take_lock();
        /* A fork that begins during this rest waits for the allocations that follow it. */
        usleep(rand_r(&seed) % (MOST_REST_MICROSECONDS / 10));
        allocate(&seed);
        release_lock();
        allocate(&seed);
        usleep(rand_r(&seed) % MOST_REST_MICROSECONDS);
    }
    return NULL;
}

/* The thread takes no signals, and lasts as long as the process. */
void start_allocating_thread(unsigned seed) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    if (pthread_create(&thread, NULL, allocate_for_ever, (void *)(size_t)seed)) abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void allocate_once(unsigned seed) { allocate(&seed); }

/* `path` is a copy of this library. */
void load_use_and_unload(const char *path, unsigned seed) {
    void *copy = dlopen(path, seed % 2 ? RTLD_NOW : RTLD_LAZY);
    if (!copy) abort();
    usleep(rand_r(&seed) % MOST_REST_MICROSECONDS);
    ((void (*)(unsigned))dlsym(copy, "allocate_once"))(seed);
    dlclose(copy);
}

/* As `setitimer`, for any signal. It replaces the last timer. */
void send_signal_after(int number, long nanoseconds) {
    static timer_t timer;
    static int has_timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
    struct itimerspec when = {.it_value = {nanoseconds / 1000000000, nanoseconds % 1000000000}};
    if (has_timer) timer_delete(timer);
    has_timer = 1;
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) || timer_settime(timer, 0, &when, NULL)) abort();
}
