/* A small server with one of each thing that a snapshot must carry. It prints the number of each round.
 *
 * usage: service MILLISECONDS [assert|crash|bugs|noise|compute]
 * With assert its last round breaks an invariant, with crash a worker crashes halfway, with bugs its last round has a race, a
 * leak and an overflow, with noise it reads much that does not compress, and with compute it then works for long enough to get a
 * digest. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <vassert.h>

enum { HEAP = 6 << 20, PAGE = 4096, JOBS = 64 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static pthread_rwlock_t table_lock = PTHREAD_RWLOCK_INITIALIZER;
static long *job, *table[JOBS], balance = 1;
static volatile long unguarded;
static int is_over;
static volatile sig_atomic_t children_ended;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static void count_child(int signal) { children_ended += signal == SIGCHLD; }

static void *work(void *unused) {
    double total = 0.5;
    pthread_mutex_lock(&lock);
    while (!is_over) {
        long *taken = job;
        job = NULL;
        if (!taken) {
            pthread_cond_wait(&posted, &lock);
            continue;
        }
        pthread_mutex_unlock(&lock);
        pthread_rwlock_wrlock(&table_lock);
        total += *taken;
        free(table[*taken % JOBS]);
        table[*taken % JOBS] = taken;
        usleep(300);
        pthread_rwlock_unlock(&table_lock);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
    return total > 0 ? unused : NULL;
}

/* Its timeout is longer than the time between two snapshots. */
static void *time_out(void *unused) {
    int pair[2];
    char byte;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_usec = 500000}, sizeof(struct timeval));
    long start = now();
    assert(read(pair[0], &byte, 1) == -1 && errno == EAGAIN && now() - start >= 490);
    return unused;
}

static void *misbehave(void *unused) {
    unguarded = 1;
    ((volatile char *)malloc(5000))[5000] = 1;
    return unused;
}

static void overdraw(void) { balance = -1; }

int main(int argc, char **argv) {
    long start = now(), length = atol(argv[1]);
    const char *mode = argc > 2 ? argv[2] : "";
    char *heap = malloc(HEAP), *sealed = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long at = 0; at < HEAP; at += PAGE) *(long *)(heap + at) = at + 1;
    sealed[7] = 7;
    mprotect(sealed, PAGE, PROT_NONE);
    int file = open("state", O_RDWR | O_CREAT, 0600), requests[2], answers[2];
    assert(ftruncate(file, PAGE + 100) == 0 && pipe(requests) == 0 && pipe(answers) == 0);
    long *mapped = mmap(0, PAGE + 100, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    long *shared = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = count_child, .sa_flags = SA_RESTART}, 0);
    if (fork() == 0) {
        close(requests[1]);
        for (long round; read(requests[0], &round, sizeof round) > 0; write(answers[1], "", 1)) *shared += round;
        _exit(0);
    }
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], 0, i ? work : time_out, 0);

    long round = 0, sum = 0, crashes = 0;
    for (char byte; now() < start + length; round++) {
        assert(write(requests[1], &round, sizeof round) > 0 && read(answers[0], &byte, 1) == 1);
        sum += round;
        mapped[PAGE / sizeof(long) + round % 12] += heap[round * 17 % (HEAP / PAGE) * PAGE]++;
        assert(*shared == sum);
        /* No copy of a descriptor may outlive its close. */
        int locked = open("lock", O_RDWR | O_CREAT, 0600);
        assert(flock(locked, LOCK_EX | LOCK_NB) == 0);
        pthread_rwlock_rdlock(&table_lock);
        mapped[0] += table[round % JOBS] ? *table[round % JOBS] : 0;
        pthread_rwlock_unlock(&table_lock);
        pthread_mutex_lock(&lock);
        if (!job) *(job = malloc(24 + round % 200)) = round;
        pthread_cond_signal(&posted);
        pthread_mutex_unlock(&lock);
        if (!strcmp(mode, "noise")) getrandom(heap + PAGE, 64 * PAGE, 0);
        usleep(2000);
        close(locked);
        if (!strcmp(mode, "crash") && !crashes && now() > start + length / 3) {
            crashes++;
            if (fork() == 0) *(volatile char *)sealed = 1;
        }
        printf("round %ld\n", round);
        fflush(stdout);
        VASSERT(balance > 0);
    }
    for (int i = 0; i < 40 && !strcmp(mode, "compute"); i++) {
        for (long n = 0; n < 10000000; n++) __asm__ volatile("");
        usleep(1000);
    }
    if (!strcmp(mode, "assert")) overdraw();
    VASSERT(balance > 0);
    pthread_mutex_lock(&lock);
    is_over = 1;
    pthread_cond_broadcast(&posted);
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < 3; i++) pthread_join(threads[i], 0);
    if (!strcmp(mode, "bugs")) {
        for (int i = 0; i < 2; i++) pthread_create(&threads[i], 0, misbehave, 0);
        for (int i = 0; i < 2; i++) pthread_join(threads[i], 0);
    }
    assert(children_ended == crashes);
    close(requests[1]);
    while (wait(0) > 0) {}
    mprotect(sealed, PAGE, PROT_READ);
    printf("done %d %ld\n", sealed[7], mapped[0]);
    free(heap);
}
