/* Preloaded into a process, makes its disk full or stalled, as the number in $CONTROL_FILE says:
 * no file may grow past that size, a negative one holds every write, and 0 does neither.
 * Unless it is built with ALLOCATES, it is a file system that cannot allocate ahead. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static long setting(void) {
    char text[32] = {0};
    int file = open(getenv("CONTROL_FILE"), O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    return length > 0 ? atol(text) : 0;
}

ssize_t pwrite64(int file, const void *bytes, size_t length, off64_t offset) {
    long most;
    if (setting() < 0) write(STDERR_FILENO, "the disk is stalled\n", 20);
    while ((most = setting()) < 0) usleep(1000);
    struct stat status;
    if (most > 0 && fstat(file, &status) == 0) {
        off64_t room = (status.st_size > most ? status.st_size : most) - offset;
        if (room <= 0) {
            errno = ENOSPC;
            return -1;
        }
        /* A real disk takes what fits, and tears the rest. */
        if ((off64_t)length > room) length = room;
    }
    return syscall(SYS_pwrite64, file, bytes, length, offset);
}

int posix_fallocate(int file, off_t offset, off_t length) {
#ifdef ALLOCATES
    long most = setting();
    struct stat status;
    if (fstat(file, &status) != 0) return errno;
    if (most > 0 && offset + length > most && offset + length > status.st_size) return ENOSPC;
    return ftruncate(file, offset + length > status.st_size ? offset + length : status.st_size);
#else
    return EOPNOTSUPP;
#endif
}
