/* Lets a case talk to an outsider: the case NAME_outside of the same program, which runs natively in
 * the same directory. The outsider's FIRST_PID is the pid of the recorder, or of the native run. */
#ifndef HINDSIGHT_TEST_OUTSIDER_H
#define HINDSIGHT_TEST_OUTSIDER_H

#include "tree/family.h"

#define WITH_OUTSIDER(name) CASE(name), CASE(name##_outside)
#define READ_WRITE (PROT_READ | PROT_WRITE)

/* Fixed numbers, so that they are known after an exec. */
enum { TELLING = 20, HEARING = 21 };

static inline void move_descriptor(int from, int to) {
    CHECK_OK(dup2(from, to));
    CHECK_OK(close(from));
}

static inline void open_fifo(const char *path, int fd) {
    CHECK(mkfifo(path, 0666) == 0 || errno == EEXIST);
    move_descriptor(CHECK_OK(open(path, fd == TELLING ? O_WRONLY : O_RDONLY)), fd);
}

static inline void tell(long number) { CHECK_EQ(write(TELLING, &number, sizeof number), sizeof number); }

static inline long hear(void) {
    long number;
    CHECK_EQ(read(HEARING, &number, sizeof number), sizeof number);
    return number;
}

/* Tells, and waits until the other side has acted on it. */
static inline long ask(long number) {
    tell(number);
    return hear();
}

/* Gives the outsider's pid. */
static inline pid_t meet_outsider(void) {
    open_fifo("outward", TELLING);
    open_fifo("inward", HEARING);
    return hear();
}

static inline void meet_guests(void) {
    open_fifo("outward", HEARING);
    open_fifo("inward", TELLING);
    tell(getpid());
}

static inline pid_t first_pid(void) { return atoi(getenv("FIRST_PID")); }

/* Whether it is the recorder, or descends from that. The recorder adopts orphans. */
static inline int is_in_run(pid_t pid) {
    while (pid > 1 && pid != first_pid()) {
        char path[32], text[4096] = {0};
        sprintf(path, "/proc/%d/status", pid);
        int fd = CHECK_OK(open(path, O_RDONLY));
        CHECK_OK(read(fd, text, sizeof text - 1));
        CHECK_OK(close(fd));
        pid_t process = atoi(strstr(text, "\nTgid:") + 6);
        pid = process != pid ? process : atoi(strstr(text, "\nPPid:") + 6);
    }
    return pid == first_pid();
}

/* Hears a pid, and makes sure that a signal for it would reach no stranger. */
static inline pid_t hear_guest(void) {
    pid_t pid = hear();
    CHECK(pid > 0);
    CHECK(is_in_run(pid));
    return pid;
}

/* Runs the statements when this process has ended, however it does. */
#define AFTER_THE_END(...)                                                                    \
    do {                                                                                      \
        struct gate alive_ = new_gate();                                                      \
        IN_CHILD(setsid(), close(alive_.ends[1]);                                             \
                 CHECK_EQ(read(alive_.ends[0], &(char){0}, 1), 0); __VA_ARGS__);              \
    } while (0)

/* Replaces the program with another of its cases. */
static inline void exec_case(const char *name) {
    CHECK_OK(execl(program_invocation_name, program_invocation_name, name, NULL));
}

static inline void *shared_page(void) {
    return CHECK_OK(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

static inline void init_robust_mutex(pthread_mutex_t *mutex) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    CHECK_EQ(pthread_mutex_init(mutex, &attributes), 0);
}

static inline int lock_byte(int fd, int command, int type, off_t byte) {
    return fcntl(fd, command, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1});
}

/* The pid of the other process that has locked the byte, or 0. */
static inline pid_t holder_of(int fd, off_t byte) {
    struct flock found = {.l_type = F_WRLCK, .l_start = byte, .l_len = 1};
    CHECK_OK(fcntl(fd, F_GETLK, &found));
    return found.l_type == F_UNLCK ? 0 : found.l_pid;
}

#endif
