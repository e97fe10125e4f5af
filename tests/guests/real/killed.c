/* An outsider kills one guest, and the others go on. */
#include "outsider.h"

#include <sys/ptrace.h>
#include <sys/user.h>

#define WORDS (PAGE / (long)sizeof(long))

/* The outsider of every case. */
static void kill_one(void) {
    meet_guests();
    CHECK_OK(kill(hear_guest(), SIGKILL));
}

static void check_killed(pid_t child) {
    CHECK_DIES(child, SIGKILL);
    CHECK_EXITS(IN_CHILD(put(1, "went on\n")), 0);
}

static void *sleep_for_ever(void *unused) {
    idle();
    return unused;
}

/* A dead reader must neither take what is written later, nor keep its descriptors open. */
static void parked(void) {
    meet_outsider();
    struct gate unread = new_gate(), ready = new_gate();
    pid_t child = IN_CHILD(start(sleep_for_ever, 0), open_gate(ready), pass_gate(unread));
    close(ready.ends[1]);
    pass_gate(ready);
    await_state(child, 'S');
    tell(child);
    CHECK_READS(ready.ends[0], "");
    check_killed(child);
    open_gate(unread);
    pass_gate(unread);
}

static void storing(void) {
    meet_outsider();
    volatile long *words = shared_page(), sum = 0;
    pid_t child = IN_CHILD(for (unsigned long i = 0;; i++) words[i % WORDS]++);
    while (words[0] < 100) usleep(1000);
    tell(child);
    check_killed(child);
    for (int i = 0; i < WORDS; i++) {
        CHECK(words[i] == words[0] || words[i] == words[0] - 1);
        sum += words[i];
    }
    dprintf(1, "%ld\n", sum);
}

/* The child may die between a write and its record of that write. */
static void writing(void) {
    meet_outsider();
    struct gate numbers = new_gate();
    pid_t child = IN_CHILD(for (long i = 0;; i++) CHECK_OK(write(numbers.ends[1], &i, sizeof i)));
    close(numbers.ends[1]);
    long count = 0;
    for (long number; CHECK_OK(read(numbers.ends[0], &number, sizeof number)); count++) {
        CHECK_EQ(number, count);
        if (count == 100) tell(child);
    }
    check_killed(child);
    dprintf(1, "%ld\n", count);
}

static void holding_mutex(void) {
    meet_outsider();
    struct gate locked = new_gate();
    pthread_mutex_t *mutex = shared_page();
    init_robust_mutex(mutex);
    pid_t child = IN_CHILD(CHECK_EQ(pthread_mutex_lock(mutex), 0); open_gate(locked);
                           await_state(getppid(), 'S'); tell(getpid()); idle());
    pass_gate(locked);
    CHECK_EQ(pthread_mutex_lock(mutex), EOWNERDEAD);
    CHECK_EQ(pthread_mutex_consistent(mutex), 0);
    CHECK_EQ(pthread_mutex_unlock(mutex), 0);
    check_killed(child);
}

/* The child's stores are to its parent's own memory. */
static void vforked(void) {
    static volatile long count;
    meet_outsider();
    pid_t child = vfork();
    if (child == 0) {
        for (;;)
            if (++count == 1000) tell(getpid());
    }
    CHECK(child > 0 && count >= 1000);
    check_killed(child);
    dprintf(1, "%ld\n", count);
}

static void do_nothing(int signal) { (void)signal; }

enum { KILLS = 40 };

/* Each child dies at another point of a handler's start or return, and half of them under a tracer. */
static void handling(void) {
    meet_outsider();
    for (int round = 0; round < KILLS; round++) {
        pid_t child = IN_CHILD({
            if (round % 2) CHECK_OK(ptrace(PTRACE_TRACEME, 0, 0, 0));
            signal(SIGUSR1, do_nothing);
            for (long count = 0;; count++) {
                if (count == 60) tell(getpid());
                raise(SIGUSR1);
            }
        });
        int status;
        while (CHECK_OK(waitpid(child, &status, 0)) && WIFSTOPPED(status)) {
            ptrace(PTRACE_GETFPREGS, child, 0, &(struct user_fpregs_struct){0});
            ptrace(PTRACE_CONT, child, 0, WSTOPSIG(status));
        }
        CHECK_EQ(status, SIGKILL);
    }
}

static void handling_outside(void) {
    meet_guests();
    for (int round = 0; round < KILLS; round++) CHECK_OK(kill(hear_guest(), SIGKILL));
}

#define KILLED(name) CASE(name), {#name "_outside", kill_one}

MAIN(KILLED(parked), KILLED(storing), KILLED(writing), KILLED(holding_mutex), KILLED(vforked),
     WITH_OUTSIDER(handling))
