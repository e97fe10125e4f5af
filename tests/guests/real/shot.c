/* Linux itself kills the child, so to the recorder that comes from outside. */
#include "tree/family.h"

static void by_a_pipe(void) {
    int trigger[2], ready[2], status;
    CHECK_OK(pipe(trigger));
    CHECK_OK(pipe(ready));
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        CHECK_OK(fcntl(trigger[0], F_SETOWN, getpid()));
        CHECK_OK(fcntl(trigger[0], F_SETSIG, SIGKILL));
        CHECK_OK(fcntl(trigger[0], F_SETFL, O_ASYNC));
        CHECK_OK(write(ready[1], "", 1));
        for (;;) pause();
    }
    CHECK_EQ(read(ready[0], &status, 1), 1);
    CHECK_OK(write(trigger[1], "", 1));
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, SIGKILL);
}

MAIN(CASE(by_a_pipe))
