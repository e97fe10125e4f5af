/* usage: round_trip BLOCKED MILLISECONDS
 *
 * Two threads pass a byte to and fro through pipes for that long, while BLOCKED others each wait
 * to read a pipe of their own. Prints the seconds that a round trip took. */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { STACK_BYTES = 64 * 1024, TRIPS_A_BATCH = 100 };

static int there[2], back[2];
static sem_t about_to_block;

static void open_pipe(int ends[2]) {
    if (pipe(ends) != 0) err(1, "pipe");
}

static void give(int ends[2]) {
    if (write(ends[1], "x", 1) != 1) err(1, "write");
}

static void take(int ends[2]) {
    char byte;
    if (read(ends[0], &byte, 1) != 1) err(1, "read");
}

static void *block(void *unused) {
    int silent[2];
    open_pipe(silent);
    sem_post(&about_to_block);
    take(silent);
    return unused;
}

static void *echo(void *unused) {
    for (;;) {
        take(there);
        give(back);
    }
    return unused;
}

static void start_thread(void *(*body)(void *)) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    if ((errno = pthread_create(&thread, &attributes, body, NULL)) != 0) err(1, "pthread_create");
    pthread_attr_destroy(&attributes);
}

/* The usual soft limit is too low for the blocked threads' pipes. */
static void allow_all_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) err(1, "getrlimit");
    limit.rlim_cur = limit.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &limit) != 0) err(1, "setrlimit");
}

static void run_batch(void) {
    for (int trip = 0; trip < TRIPS_A_BATCH; trip++) {
        give(there);
        take(back);
    }
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "usage: round_trip BLOCKED MILLISECONDS");
    int blocked = atoi(argv[1]);
    double duration = atof(argv[2]) / 1e3;

    allow_all_descriptors();
    sem_init(&about_to_block, 0, 0);
    for (int i = 0; i < blocked; i++) start_thread(block);
    for (int i = 0; i < blocked; i++) sem_wait(&about_to_block);
    open_pipe(there);
    open_pipe(back);
    start_thread(echo);
    /* Not timed: meanwhile the last threads reach their reads. */
    run_batch();

    double start = seconds_now(), elapsed;
    long trips = 0;
    do {
        run_batch();
        trips += TRIPS_A_BATCH;
        elapsed = seconds_now() - start;
    } while (elapsed < duration);
    printf("%e\n", elapsed / trips);
    return 0;
}
