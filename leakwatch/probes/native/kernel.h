/* Direct system calls, which bypass other tools' hooks. The recorder's thread has its own descriptor table, so a hook
 * that opened a file there would later use that number in the program's threads. */
#ifndef LEAKWATCH_KERNEL_H
#define LEAKWATCH_KERNEL_H

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

extern __attribute__((visibility("hidden"))) size_t own_mapped_bytes; /* mapped by the three functions below */

static inline void *counted(void *pages, size_t gain) {
    if (pages != MAP_FAILED) __atomic_add_fetch(&own_mapped_bytes, gain, __ATOMIC_RELAXED);
    return pages;
}

/* MAP_FAILED if there is no room. */
static inline void *map_pages(size_t size) {
    return counted((void *)syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1L, 0L), size);
}

static inline void *resize_pages(void *pages, size_t old_size, size_t size) {
    return counted((void *)syscall(SYS_mremap, pages, old_size, size, (long)MREMAP_MAYMOVE), size - old_size);
}

static inline void unmap_pages(void *pages, size_t size) { counted((void *)syscall(SYS_munmap, pages, size), -size); }

/* Returns false if the memory cannot be read. `pid` must be this process's. */
static inline bool copy_own_memory(pid_t pid, void *into, uintptr_t address, size_t size) {
    return syscall(SYS_process_vm_readv, (long)pid, &(struct iovec){into, size}, 1L, &(struct iovec){(void *)address, size}, 1L, 0L) == (long)size;
}

/* Gives how many bytes were read, or -1. */
static inline long read_file(const char *path, void *into, size_t most) {
    long file = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return -1;
    long count = syscall(SYS_read, file, into, most);
    syscall(SYS_close, file);
    return count;
}

/* Replaces a file atomically, by writing `draft` and renaming it. It follows no link, since another user could have
 * planted one in place of the folder or of either file. */
static inline void replace_file(const char *folder, const char *name, const char *draft, const void *data, size_t size) {
    long place = syscall(SYS_openat, AT_FDCWD, folder, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (place < 0) return;
    long file = syscall(SYS_openat, place, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    long count = file < 0 ? -1 : syscall(SYS_write, file, data, size);
    if (file < 0 || syscall(SYS_close, file) || count != (long)size || syscall(SYS_renameat, place, draft, place, name))
        syscall(SYS_unlinkat, place, draft, 0);
    syscall(SYS_close, place);
}

#endif
