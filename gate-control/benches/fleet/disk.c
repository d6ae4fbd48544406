/* Preloaded into a control plane, steers its syncs by files in the folder CONTROL, which the
 * compiler is given. While `stall` exists they wait, and say so by creating `waiting`. While `fail`
 * exists they fail. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int exists(const char *path) { return access(path, F_OK) == 0; }

static int steer(long call, int file) {
    if (exists(CONTROL "/stall")) close(open(CONTROL "/waiting", O_CREAT | O_CLOEXEC, 0600));
    while (exists(CONTROL "/stall")) usleep(1000);
    if (exists(CONTROL "/fail")) {
        errno = EIO;
        return -1;
    }
    return syscall(call, file);
}

int fsync(int file) { return steer(SYS_fsync, file); }

int fdatasync(int file) { return steer(SYS_fdatasync, file); }
