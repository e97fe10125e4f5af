/* Signals between guests and outsiders. */
#include "outsider.h"

static void be_stopped_and_continued(pid_t child) {
    int status;
    tell(child);
    CHECK_STOPS(child, SIGSTOP);
    tell(0);
    CHECK_EQ(waitpid(child, &status, WCONTINUED), child);
    CHECK(WIFCONTINUED(status));
    tell(0);
}

static void signalled(void) {
    pid_t outsider = meet_outsider();
    struct gate ready = new_gate();
    pid_t waiting = IN_CHILD({
        block(SIGTERM);
        block(SIGCONT);
        open_gate(ready);
        siginfo_t continued = take(SIGCONT), terminated = take(SIGTERM);
        CHECK(continued.si_code == SI_USER && terminated.si_code == SI_USER);
        CHECK_EQ(continued.si_pid, outsider);
        CHECK_EQ(terminated.si_pid, outsider);
    });
    pass_gate(ready);
    be_stopped_and_continued(waiting);
    CHECK_EXITS(waiting, 0);

    pid_t reading = IN_CHILD(pass_gate(ready));
    await_state(reading, 'S');
    be_stopped_and_continued(reading);
    CHECK_DIES(reading, SIGTERM);

    pid_t spinning = IN_CHILD(open_gate(ready); for (;;) continue);
    pass_gate(ready);
    be_stopped_and_continued(spinning);
    CHECK_DIES(spinning, SIGTERM);
}

static void signalled_outside(void) {
    meet_guests();
    for (int round = 0; round < 3; round++) {
        pid_t child = hear_guest();
        CHECK_OK(kill(child, SIGSTOP));
        hear();
        CHECK_OK(kill(child, SIGCONT));
        hear();
        CHECK_OK(kill(child, SIGTERM));
    }
}

/* Each signal for the recorder comes at another moment of its falling asleep. */
enum { WAKINGS = 5000 };

static void woken(void) {
    block(SIGUSR1);
    meet_outsider();
    for (int round = 0; round < WAKINGS; round++) {
        tell(round);
        take(SIGUSR1);
    }
}

static void woken_outside(void) {
    meet_guests();
    for (int round = 0; round < WAKINGS; round++) {
        hear();
        for (volatile int left = rand() % 100000; left > 0; left--) continue;
        CHECK_OK(kill(first_pid(), SIGUSR1));
    }
}

/* Linux is no oracle here, as it lets these signals out. So that a fault can do no harm, the signal
 * is one that is ignored by default, and is sent only once signal 0 has found no outsider. */
static void broadcasting(void) {
    CHECK_ERRNO(kill(-1, 0), ESRCH);
    block(SIGURG);
    pid_t first = getpid(), targets[] = {-1, 0, -getpgrp()};
    for (int i = 0; i < 3; i++) {
        pid_t child = IN_CHILD(CHECK_EQ(take(SIGURG).si_pid, first));
        CHECK_OK(kill(targets[i], SIGURG));
        CHECK_EXITS(child, 0);
        CHECK_EQ(is_pending(SIGURG), targets[i] != -1);
        if (targets[i] != -1) take(SIGURG);

        child = IN_CHILD(CHECK_OK(kill(targets[i], SIGURG)));
        CHECK_EQ(take(SIGURG).si_pid, child);
        CHECK_EXITS(child, 0);
    }
}

MAIN(WITH_OUTSIDER(signalled), WITH_OUTSIDER(woken), CASE(broadcasting))
