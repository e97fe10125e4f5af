/* CASE: one thread keeps busy while it waits for another. Prints how many rounds of that each handover has taken. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "check.h"

enum { HANDOVERS = 400 };

static atomic_long handovers, rounds;

/* It counts, as a lock does that sleeps in the end, so its registers never repeat. */
static void *spin(void *parity) {
    for (long mine = (long)parity, count; mine < HANDOVERS; mine += 2, handovers++) {
        for (count = 0; handovers != mine; count++) __builtin_ia32_pause();
        if (mine > 1) rounds += count;
    }
    return NULL;
}

/* A lock like Python's, which is held except during system calls. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static int is_held;

static void take(void) {
    pthread_mutex_lock(&mutex);
    while (is_held) pthread_cond_wait(&released, &mutex);
    is_held = 1;
    pthread_mutex_unlock(&mutex);
}

static void release(void) {
    pthread_mutex_lock(&mutex);
    is_held = 0;
    pthread_cond_signal(&released);
    pthread_mutex_unlock(&mutex);
}

static atomic_bool is_wanted;

static void *hog(void *unused) {
    for (struct stat status; handovers < HANDOVERS; CHECK_OK(stat("/", &status))) {
        take();
        for (volatile int work = 0; work < 2000; work++) {}
        rounds += is_wanted;
        release();
    }
    return unused;
}

static void compete(void) {
    for (; handovers < HANDOVERS; handovers++) {
        usleep(100);
        is_wanted = 1;
        take();
        is_wanted = 0;
        release();
    }
}

int main(int count, char **arguments) {
    CHECK_EQ(count, 2);
    int spins = !strcmp(arguments[1], "spin");
    pthread_t other;
    CHECK_EQ(pthread_create(&other, NULL, spins ? spin : hog, (void *)1), 0);
    spins ? (void)spin(0) : compete();
    CHECK_EQ(pthread_join(other, NULL), 0);
    printf("%ld\n", rounds / HANDOVERS);
}
