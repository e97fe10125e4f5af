/* Which error Linux gives for an odd argument, and which it gives first. No clock is ever set. */
#include <limits.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>

#include "common.h"

#define NOBODY INT_MAX
#define FAILS(error, call, ...) CHECK_ERRNO(syscall(SYS_##call, __VA_ARGS__), error)

struct attributes {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice, priority;
    uint64_t times[3];
    uint32_t utilisation[2];
    char unknown[200];
};

static void affinity_and_priorities(void) {
    cpu_set_t set;
    struct timespec interval;
    int zero = 0;
    CHECK_OK(sched_getaffinity(0, sizeof set, &set));
    FAILS(ESRCH, sched_getaffinity, -1, sizeof set, &set);
    FAILS(ESRCH, sched_setaffinity, -1, sizeof set, &set);
    FAILS(EINVAL, sched_getaffinity, NOBODY, 0, &set);
    FAILS(EINVAL, sched_getaffinity, NOBODY, sizeof set - 1, &set);
    FAILS(ESRCH, getpriority, PRIO_PROCESS, -1);
    FAILS(ESRCH, setpriority, PRIO_PROCESS, -1, 0);
    FAILS(ESRCH, getpriority, PRIO_PGRP, NOBODY);
    FAILS(EINVAL, sched_getscheduler, -1);
    FAILS(EINVAL, sched_getparam, -1, &zero);
    FAILS(EINVAL, sched_getparam, 0, NULL);
    FAILS(EINVAL, sched_getparam, NOBODY, NULL);
    FAILS(EINVAL, sched_setparam, NOBODY, NULL);
    FAILS(EFAULT, sched_setparam, NOBODY, bad_pointer);
    FAILS(EINVAL, sched_setscheduler, -1, SCHED_OTHER, bad_pointer);
    FAILS(EINVAL, sched_setscheduler, NOBODY, -1, &zero);
    FAILS(ESRCH, sched_setscheduler, NOBODY, 99, &zero);
    FAILS(EINVAL, sched_setscheduler, 0, SCHED_DEADLINE, &zero);
    FAILS(EINVAL, sched_rr_get_interval, -1, &interval);
    FAILS(ESRCH, sched_rr_get_interval, NOBODY, &interval);
    CHECK_EQ(sched_get_priority_max(SCHED_DEADLINE), 0);
    CHECK_EQ(sched_get_priority_min(SCHED_DEADLINE), 0);
    FAILS(EINVAL, sched_get_priority_max, 4);

    /* The smallest mask that holds every possible CPU is enough. */
    size_t len = 8;
    while (syscall(SYS_sched_getaffinity, 0, len, &set) == -1)
        len += 8;
    CHECK_EQ(syscall(SYS_sched_getaffinity, 0, len, &set), len);
}

static void scheduling_attributes(void) {
    struct attributes attributes;
    memset(&attributes, 0xff, sizeof attributes);
    FAILS(EINVAL, sched_getattr, -1, &attributes, 48, 0);
    FAILS(EINVAL, sched_getattr, 0, &attributes, 4097, 0);
    CHECK_OK(syscall(SYS_sched_getattr, 0, &attributes, 56, 0));
    CHECK_EQ(attributes.size, 56);
    CHECK(attributes.utilisation[0] <= 1024);

    attributes = (struct attributes){.size = 47, .nice = getpriority(PRIO_PROCESS, 0)};
    FAILS(EINVAL, sched_setattr, -1, &attributes, 0);
    FAILS(E2BIG, sched_setattr, 0, &attributes, 0);
    CHECK_EQ(attributes.size, 56);
    attributes.size = sizeof attributes;
    CHECK_OK(syscall(SYS_sched_setattr, 0, &attributes, 0));
    FAILS(ESRCH, sched_setattr, NOBODY, &attributes, 0);
    attributes.unknown[100] = 1;
    FAILS(E2BIG, sched_setattr, 0, &attributes, 0);
}

static const struct timespec second = {1, 0}, invalid = {0, -1};

static void setting_clocks(void) {
    clockid_t fixed[] = {CLOCK_MONOTONIC, CLOCK_MONOTONIC_RAW, CLOCK_BOOTTIME, CLOCK_TAI, 99,
                         CLOCK_REALTIME_COARSE, CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID};
    for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++)
        FAILS(EINVAL, clock_settime, fixed[i], &second);
    clockid_t own;
    CHECK_EQ(clock_getcpuclockid(getpid(), &own), 0);
    FAILS(EPERM, clock_settime, own, &second);
    FAILS(EFAULT, clock_settime, CLOCK_REALTIME, bad_pointer);
    FAILS(EINVAL, clock_settime, CLOCK_REALTIME, &invalid);
    FAILS(EFAULT, settimeofday, bad_pointer, NULL);
    FAILS(EFAULT, settimeofday, NULL, bad_pointer);
    FAILS(EINVAL, settimeofday, &invalid, NULL);
}

static void waiting_on_clocks(void) {
    timer_t timer;
    clockid_t only_read[] = {CLOCK_MONOTONIC_RAW, CLOCK_MONOTONIC_COARSE, CLOCK_REALTIME_COARSE};
    for (size_t i = 0; i < sizeof only_read / sizeof *only_read; i++) {
        FAILS(EOPNOTSUPP, clock_nanosleep, only_read[i], 0, &second, NULL);
        FAILS(EOPNOTSUPP, timer_create, only_read[i], NULL, &timer);
    }
    FAILS(EOPNOTSUPP, clock_nanosleep, CLOCK_THREAD_CPUTIME_ID, 0, &second, NULL);
}

static void polling(void) {
    struct epoll_event event;
    int epoll = CHECK_OK(epoll_create1(0));
    FAILS(EINVAL, epoll_wait, epoll, &event, INT_MAX, 0);
    FAILS(EFAULT, epoll_wait, epoll, -4096L, 1, 0);
    /* Only older kernels let the seconds make up for negative microseconds. None takes a negative sum. */
    FAILS(EINVAL, select, 0, NULL, NULL, NULL, &(struct timeval){0, -1000000});
    FAILS(EINVAL, select, 0, NULL, NULL, NULL, &(struct timeval){1, -1});

    /* select ignores a descriptor that the table has never had room for, and refuses a closed one. */
    fd_set set;
    FD_ZERO(&set);
    FD_SET(700, &set);
    CHECK_EQ(select(701, &set, NULL, NULL, &(struct timeval){0, 0}), 0);
    CHECK_OK(close(CHECK_OK(dup2(epoll, 600))));
    FD_SET(700, &set);
    CHECK_ERRNO(select(701, &set, NULL, NULL, &(struct timeval){0, 0}), EBADF);
    CHECK_ERRNO(pselect(701, NULL, &set, NULL, &(struct timespec){0, 0}, NULL), EBADF);
}

static char *new_pages(int count, int flags) {
    return CHECK_OK(mmap(0, count * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0));
}

static void locked_pages(void) {
    char *first = new_pages(2, 0), *second = first + 4096;
    *first = *second = 1;
    CHECK_OK(mlock(second, 1));
    CHECK_ERRNO(madvise(first, 8192, MADV_DONTNEED), EINVAL);
    CHECK(*first == 0 && *second == 1);
    CHECK_ERRNO(madvise(second, 4096, MADV_FREE), EINVAL);
    CHECK_ERRNO(madvise(second, 4096, MADV_PAGEOUT), EINVAL);
    CHECK_ERRNO(msync(second, 4096, MS_INVALIDATE), EBUSY);
    CHECK_OK(madvise(second, 0, MADV_DONTNEED));

    /* A lock moves with its page, and a child has none. */
    second = CHECK_OK(mremap(second, 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, first));
    CHECK_ERRNO(madvise(second, 4096, MADV_DONTNEED), EINVAL);
    int status;
    if (CHECK_OK(fork()) == 0)
        _exit(madvise(second, 4096, MADV_DONTNEED));
    CHECK_OK(wait(&status));
    CHECK_EQ(status, 0);
    CHECK_OK(munlock(second, 4096));
    CHECK_OK(madvise(second, 4096, MADV_DONTNEED));

    CHECK_ERRNO(madvise(new_pages(1, MAP_LOCKED), 4096, MADV_DONTNEED), EINVAL);
    CHECK_OK(mlockall(MCL_FUTURE));
    char *later = new_pages(1, 0);
    CHECK_ERRNO(madvise(later, 4096, MADV_DONTNEED), EINVAL);
    CHECK_OK(munlockall());
    CHECK_OK(madvise(later, 4096, MADV_DONTNEED));
    CHECK_OK(madvise(new_pages(1, 0), 4096, MADV_DONTNEED));
}

int main(void) {
    affinity_and_priorities();
    scheduling_attributes();
    /* A container's filter refuses these calls before Linux looks at them. */
    if (prctl(PR_GET_SECCOMP) <= 0)
        setting_clocks();
    waiting_on_clocks();
    polling();
    locked_pages();
}
