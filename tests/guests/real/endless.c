/* Programs that never end by themselves. Each prints its children's pids, and then "ready". */
#include <linux/futex.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <time.h>

#include "outsider.h"

static struct gate started;

static void announce(void) {
    dprintf(1, "%d\n", getpid());
    open_gate(started);
}

/* Starts a child, and returns when it sleeps in the call. */
#define BLOCK_IN(call)                                                              \
    do {                                                                            \
        pid_t child_ = IN_CHILD(announce(), (void)(call), CHECK(!"it returned"));   \
        pass_gate(started);                                                         \
        await_state(child_, 'S');                                                   \
    } while (0)

static void block_every_signal(void) {
    sigset_t all;
    sigfillset(&all);
    CHECK_OK(sigprocmask(SIG_BLOCK, &all, NULL));
}

static void drop_root(void) {
    if (geteuid() == 0) CHECK(setuid(65534) == 0 || errno == EINVAL || errno == EPERM);
}

/* After the last output come only common calls, and then none at all. */
static void scattered(void) {
    started = new_gate();
    block_every_signal();
    IN_CHILD(announce(), idle());
    IN_CHILD(CHECK_OK(setsid()), announce(), idle());
    IN_CHILD(CHECK_OK(setpgid(0, 0)), announce(), idle());
    IN_CHILD(drop_root(), announce(), idle());
    for (int i = 0; i < 4; i++) pass_gate(started);
    int fd = file_with("file", "text");
    put(1, "ready\n");
    for (int i = 0; i < 200; i++) {
        CHECK_OK(clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0}));
        CHECK_EQ(pread(fd, &(char){0}, 1, i % 4), 1);
    }
    CHECK_EQ(pread(fd, &(char){0}, 1, 0x7654321), 0);
    for (;;) continue;
}

static void blocked(void) {
    static char plenty[1 << 20];
    started = new_gate();
    block_every_signal();
    int fd = file_with("file", ""), *word = shared_page(), pair[2];
    CHECK_OK(lock_byte(fd, F_SETLK, F_WRLCK, 0));
    CHECK_OK(flock(fd, LOCK_EX));
    CHECK_OK(mkfifo("fifo", 0600));
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    BLOCK_IN(lock_byte(fd, F_SETLKW, F_WRLCK, 0));
    BLOCK_IN(flock(open("file", O_RDONLY), LOCK_EX));
    BLOCK_IN(syscall(SYS_futex, word, FUTEX_WAIT, 0, NULL));
    BLOCK_IN(open("fifo", O_RDONLY));
    BLOCK_IN(CHECK_OK(write(new_gate().ends[1], plenty, sizeof plenty)));
    BLOCK_IN(recv(pair[0], plenty, 1, 0));
    put(1, "ready\n");
    pass_gate(started);
}

MAIN(CASE(scattered), CASE(blocked))
