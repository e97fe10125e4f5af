/* Threads that all poll one pipe, and race to read each token from it. */
#include <poll.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/select.h>
#include <time.h>

#include "files/common.h"
#include "outsider.h"

#define THREADS 8
#define WAIT_MS 3

static int tokens[2], losses;
static sem_t taken;
static void (*await_token)(int epoll), (*afterwards)(void);

static int epoll_of(int fd, unsigned events) {
    int epoll = CHECK_OK(epoll_create1(0));
    CHECK_OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}));
    return epoll;
}

static void in_epoll(int epoll) {
    struct epoll_event event;
    CHECK_EQ(epoll_wait(epoll, &event, 1, -1), 1);
    CHECK_EQ(event.data.fd, tokens[0]);
}

static void in_poll(int epoll) {
    (void)epoll;
    struct pollfd list[] = {{-1, POLLIN, 0}, {tokens[0], POLLIN, 0}};
    CHECK_EQ(poll(list, 2, -1), 1);
    CHECK(list[0].revents == 0 && list[1].revents != 0);
}

static void in_select(int epoll) {
    (void)epoll;
    fd_set set;
    FD_ZERO(&set);
    FD_SET(tokens[0], &set);
    CHECK_EQ(select(tokens[0] + 1, &set, NULL, NULL, NULL), 1);
    CHECK(FD_ISSET(tokens[0], &set));
}

static void *compete(void *unused) {
    static int has_finished;
    int epoll = epoll_of(tokens[0], EPOLLIN), has_lost = 0;
    CHECK_OK(sem_post(&taken));
    for (long got = 1; got != 0;) {
        await_token(epoll);
        got = read(tokens[0], (char[1]){0}, 1);
        if (got == 1) CHECK_OK(sem_post(&taken));
        if (got == -1) {
            CHECK_EQ(errno, EAGAIN);
            has_lost = __atomic_add_fetch(&losses, 1, __ATOMIC_SEQ_CST);
        }
    }
    if (afterwards && has_lost && !__atomic_exchange_n(&has_finished, 1, __ATOMIC_SEQ_CST)) afterwards();
    return unused;
}

static void race(void (*how)(int), int rounds) {
    pthread_t threads[THREADS];
    await_token = how;
    CHECK_OK(pipe2(tokens, O_NONBLOCK));
    CHECK_OK(sem_init(&taken, 0, 0));
    for (int index = 0; index < THREADS; index++) {
        threads[index] = start(compete, 0);
        CHECK_OK(sem_wait(&taken));
    }
    for (int round = 0; round < rounds; round++) {
        put(tokens[1], "x");
        CHECK_OK(sem_wait(&taken));
    }
    CHECK_OK(close(tokens[1]));
    for (int index = 0; index < THREADS; index++) finish(threads[index]);
}

static void count_losses(void (*how)(int)) {
    race(how, 150);
    printf("%d\n", losses);
}

static void by_epoll(void) { count_losses(in_epoll); }
static void by_poll(void) { count_losses(in_poll); }
static void by_select(void) { count_losses(in_select); }

static void *raise_soon(void *fd) {
    usleep(1000);
    CHECK_OK(eventfd_write((long)fd, 1));
    return NULL;
}

static void *signal_soon(void *thread) {
    usleep(1000);
    CHECK_EQ(pthread_kill((pthread_t)thread, SIGUSR1), 0);
    return NULL;
}

static long now(void) {
    struct timespec time;
    CHECK_OK(clock_gettime(CLOCK_MONOTONIC, &time));
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* An edge and a one-shot are each reported once, and Linux ends no timeout early. */
static void check_reported_once(unsigned mode) {
    int counter = CHECK_OK(eventfd(0, 0)), epoll = epoll_of(counter, EPOLLIN | mode);
    struct epoll_event events[2];
    pthread_t raiser = start(raise_soon, counter);
    CHECK_EQ(epoll_wait(epoll, events, 2, -1), 1);
    CHECK(events[0].events == EPOLLIN && events[0].data.fd == counter);
    finish(raiser);
    long started = now();
    CHECK_EQ(epoll_wait(epoll, events, 2, WAIT_MS), 0);
    CHECK(now() - started >= WAIT_MS * 1000000L);
}

/* A signal ends a poll in spite of SA_RESTART, and the poll then keeps no file open. */
static void check_interruption(void) {
    int ends[2];
    sigset_t none;
    CHECK_OK(pipe(ends));
    sigemptyset(&none);
    count_signals(SIGUSR1, SA_RESTART);
    block(SIGUSR1);
    block(SIGPIPE);
    int epoll = epoll_of(ends[0], EPOLLIN);
    pthread_t sender = start(signal_soon, pthread_self());
    CHECK_ERRNO(epoll_pwait(epoll, &(struct epoll_event){0}, 1, -1, &none), EINTR);
    finish(sender);
    sender = start(signal_soon, pthread_self());
    CHECK_ERRNO(ppoll(&(struct pollfd){ends[0], POLLIN, 0}, 1, NULL, &none), EINTR);
    CHECK_OK(close(ends[0]));
    CHECK_ERRNO(write(ends[1], "x", 1), EPIPE);
    finish(sender);
    CHECK_EQ(signals_taken, 2);
}

static void check_semantics(void) {
    check_reported_once(EPOLLET);
    check_reported_once(EPOLLONESHOT);
    check_interruption();
    struct pollfd closed = {900, POLLIN, 0};
    CHECK_EQ(ppoll(&closed, 1, NULL, NULL), 1);
    CHECK_EQ(closed.revents, POLLNVAL);
    CHECK_ERRNO(epoll_pwait(tokens[0], &(struct epoll_event){0}, 1, -1, &(sigset_t){0}), EINVAL);
}

/* One of the losers makes the checks, and then a thread that has never polled. */
static void semantics(void) {
    afterwards = check_semantics;
    race(in_epoll, 30);
    signals_taken = 0;
    check_semantics();
}

MAIN(CASE(by_epoll), CASE(by_poll), CASE(by_select), CASE(semantics))
