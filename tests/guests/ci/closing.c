/* Closes files in a directory of quota_fs.c in every way. */
#include <fcntl.h>
#include <sys/wait.h>

#include "check.h"

static int written(const char *name) {
    int fd = CHECK_OK(open(name, O_WRONLY | O_CREAT, 0600));
    CHECK_EQ(write(fd, "x", 1), 1);
    return fd;
}

static void in_child(int fd, int closes) {
    int status;
    if (CHECK_OK(fork()) == 0) {
        if (closes)
            CHECK_ERRNO(close(fd), EDQUOT);
        _exit(0);
    }
    CHECK_OK(wait(&status));
    CHECK_EQ(status, 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    CHECK_OK(chdir(argv[1]));
    int fd = written("last");
    CHECK_ERRNO(close(fd), EDQUOT);
    CHECK_ERRNO(close(fd), EBADF);

    fd = written("duplicated");
    CHECK_ERRNO(close(CHECK_OK(dup(fd))), EDQUOT);
    CHECK_OK(close(fd));

    fd = written("forked");
    in_child(fd, 1);
    CHECK_OK(close(fd));

    /* These flush as well, and tell nobody of the error. */
    fd = written("exited");
    in_child(fd, 0);
    CHECK_OK(close(fd));
    fd = written("replaced");
    CHECK_OK(dup2(0, CHECK_OK(dup(fd))));
    CHECK_OK(close(fd));

    fd = written("locked");
    CHECK_OK(lockf(fd, F_LOCK, 0));
    CHECK_ERRNO(close(fd), EDQUOT);

    CHECK_EQ(write(1, "x", 1), 1);
    CHECK_ERRNO(close(1), EDQUOT);
}
