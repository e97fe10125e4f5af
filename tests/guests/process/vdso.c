/* The vDSO, as programs and their libraries use it. */
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <vassert.h>

#include "cases.h"

static uintptr_t start, end;

static void find_in_maps(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[1000] = "";
    while (!strstr(line, " [vdso]\n")) CHECK(fgets(line, sizeof line, maps));
    CHECK(strstr(line, " r-xp 00000000 00:00 0 "));
    CHECK_EQ(sscanf(line, "%lx-%lx", &start, &end), 2);
    fclose(maps);
}

static int is_vdso(struct dl_phdr_info *info, size_t size, void *unused) {
    return info->dlpi_addr == start && strcmp(info->dlpi_name, "linux-vdso.so.1") == 0;
}

static void named(void) {
    find_in_maps();
    CHECK_EQ(getauxval(AT_SYSINFO_EHDR), start);
    CHECK(memcmp((void *)start, ELFMAG, SELFMAG) == 0);
    CHECK(dl_iterate_phdr(is_vdso, NULL));
}

#ifndef STATIC
typedef long (*function)(long, void *, void *);

static function look_up(const char *name) {
    void *vdso = dlopen("linux-vdso.so.1", RTLD_LAZY | RTLD_NOLOAD);
    CHECK(vdso);
    void *found = dlvsym(vdso, name, "LINUX_2.6");
    CHECK(found);
    CHECK_EQ(dlvsym(vdso, name + strlen("__vdso_"), "LINUX_2.6"), found);
    CHECK(!dlvsym(vdso, name, "LINUX_2.5"));
    return (function)found;
}

static void functions(void) {
    struct timespec before, now, resolution, expected;
    struct timeval day;
    time_t stored;
    unsigned cpu = -1, node = -1;
    CHECK_OK(syscall(SYS_clock_gettime, CLOCK_REALTIME_COARSE, &before));
    long seconds = look_up("__vdso_time")((long)&stored, NULL, NULL);
    CHECK_EQ(look_up("__vdso_gettimeofday")((long)&day, NULL, NULL), 0);
    CHECK_EQ(look_up("__vdso_clock_gettime")(CLOCK_REALTIME, &now, NULL), 0);
    CHECK_EQ(stored, seconds);
    CHECK(before.tv_sec <= seconds && seconds <= day.tv_sec && day.tv_sec <= now.tv_sec);
    CHECK_EQ((int)look_up("__vdso_clock_gettime")(1000, &now, NULL), -EINVAL);

    CHECK_EQ(look_up("__vdso_clock_getres")(CLOCK_MONOTONIC, &resolution, NULL), 0);
    CHECK_OK(syscall(SYS_clock_getres, CLOCK_MONOTONIC, &expected));
    CHECK(memcmp(&resolution, &expected, sizeof expected) == 0);
    CHECK_EQ(look_up("__vdso_getcpu")((long)&cpu, &node, NULL), 0);
    CHECK(cpu < CPU_SETSIZE && node != -1u);
}
#else
static void functions(void) { CHECK_FAILED("%s", "a static program cannot look symbols up"); }
#endif

static void *volatile outer_return;
static volatile int was_inside;

static void on_alarm(int signal, siginfo_t *info, void *context) {
    uintptr_t rip = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    if (was_inside || rip < start || rip >= end) return;
    void *frames[32];
    int depth = backtrace(frames, 32);
    while (depth > 0 && frames[depth - 1] != outer_return) depth--;
    CHECK(depth > 0);
    VASSERT(!getenv("FAIL_INSIDE"));
    was_inside = 1;
}

static __attribute__((noinline)) void read_clock(void) {
    struct timespec now;
    outer_return = __builtin_return_address(0);
    while (!was_inside) CHECK_OK(clock_gettime(CLOCK_MONOTONIC, &now));
}

/* Ends only once a signal has interrupted the vDSO, so the C library must be using it. */
static void unwinding(void) {
    void *frame;
    find_in_maps();
    backtrace(&frame, 1); /* loads the unwinder */
    struct sigaction action = {.sa_sigaction = on_alarm, .sa_flags = SA_SIGINFO | SA_RESTART};
    CHECK_OK(sigaction(SIGALRM, &action, NULL));
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL));
    read_clock();
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
}

static int clocks_agree(void) {
    struct timespec now;
    struct timeval day;
    return clock_gettime(CLOCK_REALTIME, &now) == 0 && gettimeofday(&day, NULL) == 0 &&
           now.tv_sec > 0 && day.tv_sec == now.tv_sec && time(NULL) == now.tv_sec;
}

static void asserting(void) { VASSERT(clocks_agree()); }

static void failing_call(void) {
    struct timespec now;
    CHECK_ERRNO(clock_gettime(1000, &now), EINVAL);
}

/* A check for `clock_gettime`. */
int is_no_clock(clockid_t clock) { return clock == 1000; }

/* Linux may have sealed its own, so this is not for a native run. */
static void replaced(void) {
    find_in_maps();
    int flags = MAP_FIXED | MAP_SHARED | MAP_ANONYMOUS;
    CHECK_OK(mmap((void *)start, end - start, PROT_READ, flags, -1, 0));
    CHECK_OK(execl("/proc/self/exe", "vdso", "functions", NULL));
}

MAIN(CASE(named), CASE(functions), CASE(unwinding), CASE(asserting), CASE(failing_call),
     CASE(replaced))
