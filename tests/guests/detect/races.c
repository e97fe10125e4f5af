/* Data races in C. Nothing in the program orders a racing pair, whichever of the two runs first.
 * Data is volatile only to keep each access on its own line. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "cases.h"

/* What the two sides of a case share. */
struct shared {
    bool bug;
    volatile long data;
    volatile char bytes[8];
    char buffer[64];
    int flag;
    atomic_int atomic_flag;
    int pipe[2];
    pthread_mutex_t mutex, other_mutex;
    pthread_rwlock_t rwlock;
    pthread_spinlock_t spin;
    pthread_cond_t condition;
    pthread_barrier_t meeting;
    sem_t semaphore;
};

#define SHARED(with_bug)                                                                    \
    {.bug = with_bug, .mutex = PTHREAD_MUTEX_INITIALIZER,                                   \
     .other_mutex = PTHREAD_MUTEX_INITIALIZER, .rwlock = PTHREAD_RWLOCK_INITIALIZER,        \
     .condition = PTHREAD_COND_INITIALIZER}

typedef void side(struct shared *);

struct task {
    side *run;
    struct shared *shared;
    pthread_t thread;
};

SEPARATE void *run_task(void *argument) {
    struct task *task = argument;
    task->run(task->shared);
    return NULL;
}

SEPARATE void start(struct task *task, side *run, struct shared *shared) {
    task->run = run;
    task->shared = shared;
    REQUIRE(pthread_create(&task->thread, NULL, run_task, task) == 0);
}

SEPARATE void join(struct task *task) { REQUIRE(pthread_join(task->thread, NULL) == 0); }

SEPARATE void in_threads(side *first, side *second, struct shared *shared) {
    struct task tasks[2];
    start(&tasks[0], first, shared);
    start(&tasks[1], second, shared);
    join(&tasks[0]);
    join(&tasks[1]);
}

/* Mutexes. */

static volatile long counter;

SEPARATE void count_global(struct shared *s) {
    for (int i = 0; i < 20; i++) {
        if (!s->bug) pthread_mutex_lock(&s->mutex);
        counter++; // FINDS data-race global_counter
        if (!s->bug) pthread_mutex_unlock(&s->mutex);
    }
}

SEPARATE void global_counter(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(count_global, count_global, &s);
}

SEPARATE void add_under_mutex(struct shared *s) {
    pthread_mutex_lock(&s->mutex);
    s->data += 1; // FINDS data-race different_locks
    pthread_mutex_unlock(&s->mutex);
}

SEPARATE void add_under_other_mutex(struct shared *s) {
    pthread_mutex_t *mutex = s->bug ? &s->other_mutex : &s->mutex;
    pthread_mutex_lock(mutex);
    s->data += 2; // FINDS data-race different_locks
    pthread_mutex_unlock(mutex);
}

/* The data is on the heap. */
SEPARATE void different_locks(bool bug) {
    struct shared *s = malloc(sizeof *s);
    *s = (struct shared)SHARED(bug);
    in_threads(add_under_mutex, add_under_other_mutex, s);
    free(s);
}

SEPARATE void add_after_trylock(struct shared *s) {
    bool locked;
    while (!(locked = pthread_mutex_trylock(&s->mutex) == 0) && !s->bug) sched_yield();
    s->data += 1; // FINDS data-race failed_trylock
    if (locked) pthread_mutex_unlock(&s->mutex);
}

/* With the bug, the mutex is held for the thread's whole life, so its attempt always fails. */
SEPARATE void failed_trylock(bool bug) {
    struct shared s = SHARED(bug);
    struct task task;
    pthread_mutex_lock(&s.mutex);
    start(&task, add_after_trylock, &s);
    s.data += 2; // FINDS data-race failed_trylock
    if (!bug) pthread_mutex_unlock(&s.mutex);
    join(&task);
    if (bug) pthread_mutex_unlock(&s.mutex);
}

SEPARATE void write_at_once(struct shared *s) {
    pthread_mutex_lock(&s->mutex);
    s->data = 1; // FINDS data-race hidden_by_sleep
    pthread_mutex_unlock(&s->mutex);
}

SEPARATE void write_after_sleep(struct shared *s) {
    usleep(3000);
    if (!s->bug) pthread_mutex_lock(&s->mutex);
    s->data = 2; // FINDS data-race hidden_by_sleep
    if (!s->bug) pthread_mutex_unlock(&s->mutex);
}

SEPARATE void hidden_by_sleep(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(write_after_sleep, write_at_once, &s);
}

/* Other locks. */

SEPARATE void read_under_rwlock(struct shared *s) {
    pthread_rwlock_rdlock(&s->rwlock);
    use(s->data); // FINDS data-race write_under_read_lock
    pthread_rwlock_unlock(&s->rwlock);
}

SEPARATE void write_under_rwlock(struct shared *s) {
    if (s->bug) pthread_rwlock_rdlock(&s->rwlock);
    else pthread_rwlock_wrlock(&s->rwlock);
    s->data = 1; // FINDS data-race write_under_read_lock
    pthread_rwlock_unlock(&s->rwlock);
}

SEPARATE void write_under_read_lock(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(read_under_rwlock, write_under_rwlock, &s);
}

SEPARATE void add_under_spin_lock(struct shared *s) {
    pthread_spin_lock(&s->spin);
    s->data += 1; // FINDS data-race skipped_spin_lock
    pthread_spin_unlock(&s->spin);
}

SEPARATE void add_beside_spin_lock(struct shared *s) {
    if (!s->bug) pthread_spin_lock(&s->spin);
    s->data += 2; // FINDS data-race skipped_spin_lock
    if (!s->bug) pthread_spin_unlock(&s->spin);
}

SEPARATE void skipped_spin_lock(bool bug) {
    struct shared s = SHARED(bug);
    REQUIRE(pthread_spin_init(&s.spin, PTHREAD_PROCESS_PRIVATE) == 0);
    in_threads(add_under_spin_lock, add_beside_spin_lock, &s);
    pthread_spin_destroy(&s.spin);
}

/* Waiting for another thread. */

SEPARATE void write_result(struct shared *s) {
    s->data = 1; // FINDS data-race read_before_join
}

/* The data is on the main thread's stack. */
SEPARATE void read_before_join(bool bug) {
    struct shared s = SHARED(bug);
    struct task task;
    start(&task, write_result, &s);
    if (!bug) join(&task);
    use(s.data); // FINDS data-race read_before_join
    if (bug) join(&task);
}

SEPARATE void write_around_signal(struct shared *s) {
    if (!s->bug) s->data = 1;
    pthread_mutex_lock(&s->mutex);
    s->flag = 1;
    pthread_cond_signal(&s->condition);
    pthread_mutex_unlock(&s->mutex);
    if (s->bug) s->data = 2; // FINDS data-race write_after_signal
}

SEPARATE void read_after_signal(struct shared *s) {
    pthread_mutex_lock(&s->mutex);
    while (!s->flag) pthread_cond_wait(&s->condition, &s->mutex);
    pthread_mutex_unlock(&s->mutex);
    use(s->data); // FINDS data-race write_after_signal
}

SEPARATE void write_after_signal(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(read_after_signal, write_around_signal, &s);
}

SEPARATE void write_between_barriers(struct shared *s) {
    pthread_barrier_wait(&s->meeting);
    s->data = 1; // FINDS data-race missing_barrier
    if (!s->bug) pthread_barrier_wait(&s->meeting);
}

SEPARATE void read_after_barriers(struct shared *s) {
    pthread_barrier_wait(&s->meeting);
    if (!s->bug) pthread_barrier_wait(&s->meeting);
    use(s->data); // FINDS data-race missing_barrier
}

SEPARATE void missing_barrier(bool bug) {
    struct shared s = SHARED(bug);
    REQUIRE(pthread_barrier_init(&s.meeting, NULL, 2) == 0);
    in_threads(write_between_barriers, read_after_barriers, &s);
    pthread_barrier_destroy(&s.meeting);
}

SEPARATE void write_around_post(struct shared *s) {
    if (s->bug) sem_post(&s->semaphore);
    s->data = 1; // FINDS data-race early_semaphore_post
    if (!s->bug) sem_post(&s->semaphore);
}

SEPARATE void read_after_post(struct shared *s) {
    REQUIRE(sem_wait(&s->semaphore) == 0);
    use(s->data); // FINDS data-race early_semaphore_post
}

SEPARATE void early_semaphore_post(bool bug) {
    struct shared s = SHARED(bug);
    REQUIRE(sem_init(&s.semaphore, 0, 0) == 0);
    in_threads(read_after_post, write_around_post, &s);
    sem_destroy(&s.semaphore);
}

static pthread_once_t once = PTHREAD_ONCE_INIT;
static volatile long setting;

SEPARATE void set_up(void) {
    setting = 1; // FINDS data-race skipped_once
}

SEPARATE void read_after_once(struct shared *s) {
    pthread_once(&once, set_up);
    escape(setting + s->data);
}

SEPARATE void read_without_once(struct shared *s) {
    if (!s->bug) pthread_once(&once, set_up);
    use(setting); // FINDS data-race skipped_once
}

SEPARATE void skipped_once(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(read_after_once, read_without_once, &s);
}

SEPARATE void write_around_pipe(struct shared *s) {
    if (s->bug) REQUIRE(write(s->pipe[1], "!", 1) == 1);
    s->data = 1; // FINDS data-race early_pipe_write
    if (!s->bug) REQUIRE(write(s->pipe[1], "!", 1) == 1);
}

SEPARATE void read_after_pipe(struct shared *s) {
    char byte;
    REQUIRE(read(s->pipe[0], &byte, 1) == 1);
    use(s->data); // FINDS data-race early_pipe_write
}

SEPARATE void early_pipe_write(bool bug) {
    struct shared s = SHARED(bug);
    REQUIRE(pipe(s.pipe) == 0);
    in_threads(read_after_pipe, write_around_pipe, &s);
    close(s.pipe[0]);
    close(s.pipe[1]);
}

/* Atomics. */

SEPARATE void raise_flag(struct shared *s) {
    if (s->bug) *(volatile int *)&s->flag = 1; // FINDS data-race plain_flag
    else atomic_store(&s->atomic_flag, 1);
}

SEPARATE void await_flag(struct shared *s) {
    if (s->bug) {
        while (!*(volatile int *)&s->flag) sched_yield(); // FINDS data-race plain_flag
    } else {
        while (!atomic_load(&s->atomic_flag)) sched_yield();
    }
}

/* The race is on the flag itself. The twin's flag is sequentially consistent. */
SEPARATE void plain_flag(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(await_flag, raise_flag, &s);
}

SEPARATE void write_around_release(struct shared *s) {
    if (!s->bug) s->data = 1;
    atomic_store_explicit(&s->atomic_flag, 1, memory_order_release);
    if (s->bug) s->data = 2; // FINDS data-race write_after_release
}

SEPARATE void read_after_acquire(struct shared *s) {
    while (!atomic_load_explicit(&s->atomic_flag, memory_order_acquire)) sched_yield();
    use(s->data); // FINDS data-race write_after_release
}

/* On x86 the release and the acquire are plain moves. */
SEPARATE void write_after_release(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(read_after_acquire, write_around_release, &s);
}

SEPARATE void add_atomically(struct shared *s) {
    __atomic_fetch_add(&s->data, 1, __ATOMIC_RELAXED); // FINDS data-race atomic_against_plain
}

SEPARATE void add_plainly(struct shared *s) {
    if (s->bug) s->data += 2; // FINDS data-race atomic_against_plain
    else __atomic_fetch_add(&s->data, 2, __ATOMIC_RELAXED);
}

SEPARATE void atomic_against_plain(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(add_atomically, add_plainly, &s);
}

SEPARATE void add_under_sync_lock(struct shared *s) {
    while (__sync_lock_test_and_set(&s->flag, 1)) sched_yield();
    s->data += 1; // FINDS data-race skipped_sync_lock
    __sync_lock_release(&s->flag);
}

SEPARATE void add_beside_sync_lock(struct shared *s) {
    while (!s->bug && !__sync_bool_compare_and_swap(&s->flag, 0, 1)) sched_yield();
    s->data += 2; // FINDS data-race skipped_sync_lock
    if (!s->bug) __sync_lock_release(&s->flag);
}

SEPARATE void skipped_sync_lock(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(add_under_sync_lock, add_beside_sync_lock, &s);
}

/* Kinds of access. Where the twins' threads touch neighbouring bytes, nothing orders them. */

SEPARATE void write_third_byte(struct shared *s) {
    s->bytes[2] = 1; // FINDS data-race same_byte
}

SEPARATE void write_third_or_fourth_byte(struct shared *s) {
    s->bytes[s->bug ? 2 : 3] = 2; // FINDS data-race same_byte
}

SEPARATE void same_byte(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(write_third_byte, write_third_or_fourth_byte, &s);
}

SEPARATE void copy_into_buffer(struct shared *s) {
    static const char text[64] = "copied";
    memcpy(s->buffer, text, opaque(s->bug ? 38 : 37)); // FINDS data-race memcpy_against_store
    barrier();
}

SEPARATE void store_into_buffer(struct shared *s) {
    s->buffer[37] = 1; // FINDS data-race memcpy_against_store
}

SEPARATE void memcpy_against_store(bool bug) {
    struct shared s = SHARED(bug);
    in_threads(copy_into_buffer, store_into_buffer, &s);
}

static volatile long *block;

SEPARATE void free_after_sleep(struct shared *s) {
    if (s->bug) usleep(5000);
    else REQUIRE(sem_wait(&s->semaphore) == 0);
    free((void *)block); // FINDS data-race free_against_use
    barrier();
}

/* The sleep lets the use come first, so the block is still allocated then. */
SEPARATE void free_against_use(bool bug) {
    struct shared s = SHARED(bug);
    struct task task;
    REQUIRE(sem_init(&s.semaphore, 0, 0) == 0);
    block = calloc(8, sizeof *block);
    start(&task, free_after_sleep, &s);
    block[4] = 1; // FINDS data-race free_against_use
    if (!bug) sem_post(&s.semaphore);
    join(&task);
    sem_destroy(&s.semaphore);
}

/* Processes that share memory. */

SEPARATE struct shared *map_shared(bool bug) {
    struct shared *s =
        mmap(NULL, sizeof *s, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(s != MAP_FAILED);
    s->bug = bug;
    return s;
}

SEPARATE pid_t start_process(side *run, struct shared *shared) {
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
        run(shared);
        _exit(0);
    }
    return child;
}

SEPARATE void join_process(pid_t child) { REQUIRE(waitpid(child, NULL, 0) == child); }

SEPARATE void count_in_process(struct shared *s) {
    if (!s->bug) pthread_mutex_lock(&s->mutex);
    s->data++; // FINDS data-race process_counter
    if (!s->bug) pthread_mutex_unlock(&s->mutex);
}

SEPARATE void process_counter(bool bug) {
    struct shared *s = map_shared(bug);
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    REQUIRE(pthread_mutex_init(&s->mutex, &attributes) == 0);
    pid_t child = start_process(count_in_process, s);
    count_in_process(s);
    join_process(child);
    munmap(s, sizeof *s);
}

SEPARATE void add_in_process(struct shared *s) {
    s->data += 1; // FINDS data-race read_before_waitpid
}

/* The fork orders the first write before the child's. */
SEPARATE void read_before_waitpid(bool bug) {
    struct shared *s = map_shared(bug);
    s->data = 1;
    pid_t child = start_process(add_in_process, s);
    if (!bug) join_process(child);
    use(s->data); // FINDS data-race read_before_waitpid
    if (bug) join_process(child);
    munmap(s, sizeof *s);
}

static const struct test_case cases[] = {
    CASE(global_counter),
    CASE(different_locks),
    CASE(failed_trylock),
    CASE(hidden_by_sleep),
    CASE(write_under_read_lock),
    CASE(skipped_spin_lock),
    CASE(read_before_join),
    CASE(write_after_signal),
    CASE(missing_barrier),
    CASE(early_semaphore_post),
    CASE(skipped_once),
    CASE(early_pipe_write),
    CASE(plain_flag),
    CASE(write_after_release),
    CASE(atomic_against_plain),
    CASE(skipped_sync_lock),
    CASE(same_byte),
    CASE(memcpy_against_store),
    CASE(free_against_use),
    CASE(process_counter),
    CASE(read_before_waitpid),
};

int main(int argc, char **argv) { return RUN_CASES(argc, argv, cases); }
