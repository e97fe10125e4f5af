#include <fcntl.h>
#include <linux/capability.h>
#include <grp.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "cases.h"

#define NOBODY 65534

static void machine(void) {
    struct utsname name;
    struct sysinfo info;
    cpu_set_t cpus;
    CHECK_OK(uname(&name));
    CHECK_OK(sysinfo(&info));
    CHECK_OK(sched_getaffinity(0, sizeof cpus, &cpus));
    CHECK_OK(sched_setaffinity(0, sizeof cpus, &cpus));
    printf("%s %s %lu %d\n", name.release, name.machine, info.totalram, CPU_COUNT(&cpus));
    CPU_ZERO(&cpus);
    CHECK_ERRNO(sched_setaffinity(0, sizeof cpus, &cpus), EINVAL);
    CHECK_OK(setpriority(PRIO_PROCESS, 0, 19));
    CHECK_EQ(getpriority(PRIO_PROCESS, 0), 19);
    char first[32], second[32];
    CHECK_EQ(getrandom(first, 32, 0) + getrandom(second, 32, 0), 64);
    CHECK(memcmp(first, second, 32) != 0);
}

/* The harness makes each program the leader of a session. */
static void relatives(void) {
    CHECK(getsid(0) == getpid() && getpgrp() == getpid() && getpgid(getpid()) == getpid());
    CHECK_ERRNO(setsid(), EPERM);
    CHECK_ERRNO(setpgid(0, 0), EPERM);
    CHECK_ERRNO(wait(NULL), ECHILD);
    printf("%d\n", getppid());
}

static void limits(void) {
    struct rlimit limit;
    CHECK_OK(getrlimit(RLIMIT_NOFILE, &limit));
    printf("%lu %lu\n", limit.rlim_cur, limit.rlim_max);
    CHECK_ERRNO(setrlimit(RLIMIT_NOFILE, &(struct rlimit){11, 10}), EINVAL);
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){10, 10}));
    CHECK_ERRNO(dup2(0, 10), EBADF);
    CHECK_ERRNO(getrlimit(99, &limit), EINVAL);
}

static unsigned effective_capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct data[2];
    CHECK_OK(syscall(SYS_capget, &header, data));
    return data[0].effective;
}

static void *sleep_forever(void *unused) {
    for (;;) pause();
    return unused;
}

static void credentials(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, sleep_forever, NULL);
    printf("%d %d %d %x\n", getuid(), getgid(), getgroups(0, NULL), effective_capabilities());
    if (effective_capabilities() & 1 << CAP_SETUID) {
        CHECK_OK(close(CHECK_OK(open("secret", O_CREAT | O_WRONLY, 0600))));
        CHECK_OK(seteuid(NOBODY));
        CHECK_EQ(effective_capabilities(), 0);
        CHECK_ERRNO(open("secret", O_RDONLY), EACCES);
        CHECK_OK(seteuid(0));
        CHECK_OK(open("secret", O_RDONLY));
        CHECK_OK(setgroups(1, &(gid_t){NOBODY}));
        CHECK_OK(setgid(NOBODY));
        CHECK_OK(setuid(NOBODY));
        CHECK_ERRNO(open("secret", O_RDONLY), EACCES);
    }
    CHECK_ERRNO(setuid(0), EPERM);
    CHECK_ERRNO(setgroups(0, NULL), EPERM);
    CHECK_OK(setresuid(-1, getuid(), -1));
    printf("%d %d %x\n", geteuid(), getegid(), effective_capabilities());
}

static char *slurp(const char *path) {
    static char text[65536];
    memset(text, 0, sizeof text);
    FILE *file = fopen(path, "r");
    CHECK(file && fread(text, 1, sizeof text - 1, file) > 0);
    fclose(file);
    return text;
}

static void proc(void) {
    pthread_t thread;
    char text[100];
    pthread_create(&thread, NULL, sleep_forever, NULL);
    CHECK_OK(prctl(PR_SET_NAME, "a name that is too long"));
    CHECK_STR(slurp("/proc/self/comm"), "a name that is \n");
    CHECK_EQ(pthread_getname_np(thread, text, sizeof text), 0);
    CHECK_STR(text, "identity");
    CHECK_EQ(pthread_setname_np(thread, "worker"), 0);
    CHECK_EQ(pthread_getname_np(thread, text, sizeof text), 0);
    CHECK_STR(text, "worker");
    char *arguments = slurp("/proc/self/cmdline");
    CHECK_STR(arguments + strlen(arguments) + 1, "proc");
    CHECK(strstr(slurp("/proc/self/status"), "\nThreads:\t2\n"));
    cpu_set_t cpus;
    CHECK_OK(sched_getaffinity(0, sizeof cpus, &cpus));
    int allowed = 0;
    for (char *digit = strstr(slurp("/proc/self/status"), "\nCpus_allowed:\t") + 15; *digit != '\n'; digit++)
        allowed += __builtin_popcount(strtol((char[]){*digit, 0}, NULL, 16));
    CHECK_EQ(allowed, CPU_COUNT(&cpus));
    CHECK_OK(mlock(text, 1));
    CHECK(strstr(slurp("/proc/self/status"), "\nVmLck:\t       4 kB\n"));
    unsigned long *auxv = (unsigned long *)slurp("/proc/self/auxv");
    while (auxv[0] != AT_ENTRY) auxv += 2;
    CHECK_EQ(auxv[1], getauxval(AT_ENTRY));

    sprintf(text, "%d (a name that is ) R %d ", getpid(), getppid());
    char *stat = slurp("/proc/self/stat");
    CHECK(strncmp(stat, text, strlen(text)) == 0);
    char *fields[53];
    int count = 2;
    for (char *field = strtok(strchr(stat, ')') + 1, " "); field; field = strtok(NULL, " "))
        fields[++count < 53 ? count : 0] = field;
    CHECK_EQ(count, 52);
    CHECK_STR(fields[20], "2");
    CHECK_EQ(strtoul(fields[48], NULL, 10), program_invocation_name);

    int fd = CHECK_OK(open("/bin/sh", O_RDONLY));
    CHECK_OK(mmap((void *)0x10000000, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, fd, PAGE));
    char *maps = slurp("/proc/self/maps");
    CHECK(strstr(maps, " [stack]\n"));
    printf("%s\n", strrchr(strtok(maps, "\n"), ' '));
    CHECK(strncmp(maps, "10000000-10001000 r--p 00001000 ", 32) == 0);
    fputs(slurp("/proc/self/limits"), stdout);
}

static void unknown_call(void) {
    CHECK_ERRNO(syscall(SYS_tuxcall), ENOSYS);
    CHECK_ERRNO(syscall(SYS_tuxcall), ENOSYS);
    CHECK_ERRNO(syscall(9999), ENOSYS);
}

MAIN(CASE(machine), CASE(relatives), CASE(limits), CASE(credentials), CASE(proc), CASE(unknown_call))
