/* inherited_lock hold COMMAND...: locks the file "locked" as descriptor 9, and becomes COMMAND.
 * inherited_lock check: a child's close of that descriptor leaves the lock in place. */
#include <fcntl.h>
#include <sys/wait.h>

#include "check.h"

int main(int argc, char **argv) {
    if (argc > 2) {
        CHECK_OK(dup2(CHECK_OK(open("locked", O_RDWR | O_CREAT, 0600)), 9));
        CHECK_OK(lockf(9, F_LOCK, 0));
        CHECK_OK(execvp(argv[2], argv + 2));
    }
    if (CHECK_OK(fork()) == 0)
        _exit(close(9));
    int status;
    CHECK_OK(wait(&status));
    CHECK_EQ(status, 0);
    struct flock lock = {.l_type = F_WRLCK};
    CHECK_OK(fcntl(9, F_OFD_GETLK, &lock));
    CHECK_EQ(lock.l_type, F_WRLCK);
}
