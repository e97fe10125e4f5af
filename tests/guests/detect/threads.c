/* Bugs that hide in how threads start, end and keep their own data. The rules are those of cases.h. */
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "cases.h"
#include "macros.h"

static pthread_t start(void *(*routine)(void *), void *argument) {
    pthread_t thread;
    REQUIRE(!pthread_create(&thread, NULL, routine, argument));
    return thread;
}

static void join(pthread_t thread) { REQUIRE(!pthread_join(thread, NULL)); }

/* Runs the routine in two threads: at once, or one after the other. */
static void twice(void *(*routine)(void *), bool at_once) {
    pthread_t first = start(routine, NULL);
    if (!at_once) join(first);
    join(start(routine, NULL));
    if (at_once) join(first);
}

static void *ignore(void *argument) { return argument; }
SEPARATE void lost_argument(bool bug) {
    char *argument = malloc(72); // FINDS leak lost_argument
    join(start(ignore, argument));
    if (!bug) free(argument);
}

static __thread char *volatile cache;
static void *fill_cache(void *bug) {
    cache = malloc(88); // FINDS leak lost_with_its_thread
    if (!bug) free(cache);
    return NULL;
}
SEPARATE void lost_with_its_thread(bool bug) { join(start(fill_cache, (void *)bug)); }

static __thread volatile int own;
static void *set_other(void *other) {
    *(int *)other = 1; // FINDS data-race lent_thread_local
    return NULL;
}
SEPARATE void lent_thread_local(bool bug) {
    pthread_t thread = start(set_other, (void *)&own);
    if (!bug) join(thread);
    own = 2; // FINDS data-race lent_thread_local
    if (bug) join(thread);
}

static atomic_int tickets;
volatile int last_ticket;
static void *take_ticket(void *unused) {
    last_ticket = atomic_fetch_add(&tickets, 1); // FINDS data-race beside_an_atomic
    return unused;
}
SEPARATE void beside_an_atomic(bool bug) { twice(take_ticket, bug); }

/* The rest have no bug. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
static volatile int waiters;
static void leave(void *unused) {
    waiters--;
    pthread_mutex_unlock(&mutex);
}
static void *wait_for_ever(void *unused) {
    pthread_mutex_lock(&mutex);
    waiters++;
    pthread_cleanup_push(leave, NULL);
    for (;;) pthread_cond_wait(&never, &mutex);
    pthread_cleanup_pop(0);
}
static int count_waiters(void) {
    pthread_mutex_lock(&mutex);
    int count = waiters;
    pthread_mutex_unlock(&mutex);
    return count;
}
SEPARATE void cancelled_while_waiting(bool bug) {
    pthread_t thread = start(wait_for_ever, NULL);
    while (!count_waiters()) usleep(100);
    pthread_cancel(thread);
    count_waiters();
    join(thread);
}

static int data, is_ready;
static void *publish(void *unused) {
    data = 1;
    STORE(is_ready, 1);
    return unused;
}
SEPARATE void macros_from_a_header(bool bug) {
    pthread_t thread = start(publish, NULL);
    while (!LOAD(is_ready)) usleep(100);
    use(data);
    join(thread);
}

static void *post(void *semaphore) {
    data = 2;
    sem_post(semaphore);
    return NULL;
}
SEPARATE void polled_semaphore(bool bug) {
    sem_t semaphore;
    sem_init(&semaphore, 0, 0);
    pthread_t thread = start(post, &semaphore);
    for (int value = 0; !value; usleep(100)) sem_getvalue(&semaphore, &value);
    use(data);
    join(thread);
}

static void *outlive(void *first) {
    join((pthread_t)first);
    use(data);
    exit(0);
}
SEPARATE void first_thread_joined(bool bug) {
    start(outlive, (void *)pthread_self());
    data = 3;
    pthread_exit(NULL);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(lost_argument),    CASE(lost_with_its_thread),    CASE(lent_thread_local),
        CASE(beside_an_atomic), CASE(cancelled_while_waiting), CASE(macros_from_a_header),
        CASE(polled_semaphore), CASE(first_thread_joined),
    };
    return RUN_CASES(argc, argv, cases);
}
