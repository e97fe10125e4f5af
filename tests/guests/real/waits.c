/* Calls that wait, while signals that are ignored keep coming or another thread runs. */
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/sem.h>
#include <sys/socket.h>
#include <time.h>

#include "files/common.h"
#include "outsider.h"

#define WAIT_MS 30
#define WAIT_NS (WAIT_MS * 1000000L)

static int semaphore;

/* Sends its parent SIGCHLD for ever, the first few times by giving it a child that ends. */
static void pester_parent(void) {
    for (int round = 0;; round++, usleep(2000)) {
        if (round % 8 != 0 || round > 100) CHECK_OK(kill(getppid(), SIGCHLD));
        else if (CHECK_OK(syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0)) == 0) _exit(0);
    }
}

/* Runs `body` in a child that gets ignored signals from a guest and from the outsider. */
static void pestered(void (*body)(void)) {
    meet_outsider();
    semaphore = hear();
    CHECK_EXITS(IN_CHILD({
        pid_t pest = IN_CHILD(pester_parent());
        ask(getpid());
        body();
        ask(0);
        CHECK_OK(kill(pest, SIGKILL));
        while (wait(NULL) != -1) continue;
    }), 0);
}

static void pester_from_outside(void) {
    int id = CHECK_OK(semget(IPC_PRIVATE, 1, 0666));
    AFTER_THE_END(semctl(id, 0, IPC_RMID));
    meet_guests();
    tell(id);
    pid_t child = hear_guest();
    tell(0);
    for (int round = 0; CHECK_OK(poll(&(struct pollfd){HEARING, POLLIN, 0}, 1, 1)) == 0; round++)
        CHECK_OK(kill(child, round % 2 ? SIGCHLD : SIGWINCH));
    hear();
    tell(0);
}

static long now(void) {
    struct timespec time;
    CHECK_OK(clock_gettime(CLOCK_MONOTONIC, &time));
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Linux ends no timeout early. One that starts again at each signal never ends. */
#define LASTS(check)                          \
    do {                                      \
        long started_ = now();                \
        check;                                \
        CHECK(now() - started_ >= WAIT_NS);   \
    } while (0)

static void time_out(void) {
    const struct timespec wait = {0, WAIT_NS};
    int silent = new_gate().ends[0], epoll = CHECK_OK(epoll_create1(0));
    struct epoll_event event = {.events = EPOLLIN};
    fd_set set;
    FD_ZERO(&set);
    FD_SET(silent, &set);
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, silent, &event));
    LASTS(CHECK_EQ(poll(&(struct pollfd){silent, POLLIN, 0}, 1, WAIT_MS), 0));
    LASTS(CHECK_EQ(epoll_wait(epoll, &event, 1, WAIT_MS), 0));
    LASTS(CHECK_EQ(select(silent + 1, &set, NULL, NULL, &(struct timeval){0, WAIT_NS / 1000}), 0));
    LASTS(CHECK_EQ(nanosleep(&wait, NULL), 0));
    LASTS(CHECK_ERRNO(semtimedop(semaphore, &(struct sembuf){0, -1, 0}, 1, &wait), EAGAIN));
}

static void timeouts(void) { pestered(time_out); }

/* The reader dawdles, so that signals come while part of the write is done. */
static void write_whole(int from, int to) {
    static unsigned numbers[1 << 18];
    for (unsigned i = 0; i < sizeof numbers / sizeof *numbers; i++) numbers[i] = i;
    pid_t reader = IN_CHILD({
        static char got[1 << 16];
        size_t total = 0;
        close(to);
        for (long len; (len = CHECK_OK(read(from, got, sizeof got))); total += len, usleep(1000))
            CHECK(total + len <= sizeof numbers && memcmp(got, (char *)numbers + total, len) == 0);
        CHECK_EQ(total, sizeof numbers);
    });
    CHECK_EQ(write(to, numbers, sizeof numbers), sizeof numbers);
    close(to);
    CHECK_EXITS(reader, 0);
}

static void write_to_pipe_and_socket(void) {
    int ends[2];
    CHECK_OK(pipe(ends));
    write_whole(ends[0], ends[1]);
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    write_whole(ends[0], ends[1]);
}

static void long_writes(void) { pestered(write_to_pipe_and_socket); }

static volatile char buffer[2 * PAGE];
static volatile pid_t reader;

static void *read_into_buffer(void *fd) {
    reader = gettid();
    return (void *)read((long)fd, (void *)buffer, sizeof buffer);
}

/* What is printed shows when the bytes that were read became visible. */
static void changing_buffer(void) {
    struct gate gate = new_gate();
    for (char filling = 'a'; filling < 'e'; filling++) {
        reader = 0;
        pthread_t thread = start(read_into_buffer, gate.ends[0]);
        while (!reader) sched_yield();
        await_state(reader, 'S');
        for (size_t i = 0; i < sizeof buffer; i++) buffer[i] = filling;
        put(gate.ends[1], "READ");
        long looks = 0;
        while (buffer[0] == filling) looks++;
        CHECK_EQ(finish(thread), 4);
        for (size_t i = 0; i < sizeof buffer; i++) CHECK_EQ(buffer[i], i < 4 ? "READ"[i] : filling);
        dprintf(1, "%ld\n", looks);
    }
}

static void *replace_descriptor(void *gate) {
    int *ends = ((struct gate *)gate)->ends;
    await_state(getpid(), 'S');
    CHECK_EQ(dup2(file_with("other", "another file"), ends[0]), ends[0]);
    CHECK_EXITS(IN_CHILD((void)0), 0);
    usleep(20000);
    put(ends[1], "!");
    return NULL;
}

/* A read keeps its file, and a child's end is nothing to it. */
static void replaced_descriptor(void) {
    struct gate gate = new_gate();
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, replace_descriptor, &gate), 0);
    CHECK_EQ(read(gate.ends[0], (char[20]){0}, 20), 1);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

/* The holder gives its lease up only when it is asked to. */
static void leased(void) {
    struct gate gate = new_gate();
    CHECK_OK(close(file_with("file", "text")));
    pid_t holder = IN_CHILD({
        block(SIGIO);
        CHECK_OK(fcntl(CHECK_OK(open("file", O_RDONLY)), F_SETLEASE, F_RDLCK));
        open_gate(gate);
        take(SIGIO);
    });
    pass_gate(gate);
    CHECK_EQ(fcntl(CHECK_OK(open("file", O_WRONLY | O_TRUNC)), F_GETFL) & O_NONBLOCK, 0);
    CHECK_EQ(fcntl(CHECK_OK(open("file", O_WRONLY | O_TRUNC)), F_GETFL) & O_NONBLOCK, 0);
    CHECK_EXITS(holder, 0);
}

MAIN(CASE(replaced_descriptor), CASE(leased), CASE(timeouts), {"timeouts_outside", pester_from_outside}, CASE(long_writes),
     {"long_writes_outside", pester_from_outside}, CASE(changing_buffer))
