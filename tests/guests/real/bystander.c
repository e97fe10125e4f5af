/* Runs its arguments in its own process group, and checks that no SIGURG reaches it meanwhile. */
#include "tree/family.h"

int main(int argc, char **argv) {
    sigset_t urgent = only(SIGURG);
    CHECK(argc > 1);
    block(SIGURG);
    CHECK_EXITS(IN_CHILD(sigprocmask(SIG_UNBLOCK, &urgent, NULL), CHECK_OK(execv(argv[1], argv + 1))), 0);
    CHECK(!is_pending(SIGURG));
}
