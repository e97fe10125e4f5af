/* seccomp and Landlock. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <ucontext.h>

#include "cases.h"

#define INSTALL(flags, rules) \
    syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){sizeof rules / sizeof *rules, rules})

/* The call meets `action` if the low half of its third argument is at least `least`. */
static void forbid(int number, unsigned least, unsigned action, int flags) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),  BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 32), BPF_JUMP(BPF_JMP | BPF_JGE, least, 0, 1),
        BPF_STMT(BPF_RET, action),              BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_EQ(INSTALL(flags, rules), 0);
}

static int status_of(void (*body)(void)) {
    int status;
    if (!CHECK_OK(fork())) body(), _exit(0);
    CHECK_OK(wait(&status));
    return status & ~0x80;
}

static void run_cat(void) {
    close(2);
    execl("/bin/cat", "cat", "/proc/self/maps", NULL);
}

static void errors(void) {
    char bytes[100] = "";
    int null = CHECK_OK(open("/dev/null", O_WRONLY));
    struct sock_filter unstored[] = {BPF_STMT(BPF_LD | BPF_MEM, 0), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    forbid(SYS_write, 90, SECCOMP_RET_ERRNO | EDOM, 0);
    forbid(SYS_getppid, 0, SECCOMP_RET_ERRNO | 0, 0);
    /* Hindsight makes these for its own ends. */
    forbid(SYS_sigaltstack, 0, SECCOMP_RET_KILL_PROCESS, 0);
    forbid(SYS_execveat, 0, SECCOMP_RET_KILL_PROCESS, 0);
    CHECK_ERRNO(INSTALL(0, unstored), EINVAL);
    for (int round = 0; round < 3; round++) {
        CHECK_EQ(write(null, bytes, 89), 89);
        CHECK_ERRNO(write(null, bytes, 90), EDOM);
        CHECK_EQ(getppid(), 0);
    }
    CHECK_EQ(prctl(PR_GET_SECCOMP), SECCOMP_MODE_FILTER);
    CHECK_EQ(status_of(run_cat), 1 << 8);
}

static void answer(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    CHECK(signal == SIGSYS && registers[REG_RAX] == SYS_getuid && info->si_syscall == SYS_getuid);
    CHECK_EQ(info->si_call_addr, registers[REG_RIP]);
    registers[REG_RAX] = info->si_errno;
}

static void traps(void) {
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    forbid(SYS_getuid, 0, SECCOMP_RET_TRAP | 77, 0);
    forbid(SYS_getuid, 0, SECCOMP_RET_ERRNO | EDOM, 0);
    CHECK_EQ(getuid(), 77);
}

static pthread_barrier_t barrier;

static void *ask_late(void *unused) {
    pthread_barrier_wait(&barrier);
    syscall(SYS_getuid);
    _exit(unused ? 1 : 2);
}

static void kill_a_thread(void) {
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&thread, NULL, ask_late, NULL);
    forbid(SYS_getuid, 0, SECCOMP_RET_KILL_THREAD, SECCOMP_FILTER_FLAG_TSYNC);
    pthread_barrier_wait(&barrier);
    pthread_join(thread, NULL);
}

static void kill_the_process(void) {
    signal(SIGSYS, SIG_IGN);
    forbid(SYS_getuid, 0, SECCOMP_RET_KILL_PROCESS, 0);
    syscall(SYS_getuid);
}

static void be_strict(void) {
    if (prctl(PR_GET_SECCOMP) != 0) raise(SIGKILL);
    CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT));
    syscall(SYS_getpid);
}

static void kills(void) {
    CHECK_EQ(status_of(kill_a_thread), 0);
    CHECK_EQ(status_of(kill_the_process), SIGSYS);
    CHECK_EQ(status_of(be_strict), SIGKILL);
}

static void traced(void) {
    int status;
    long message;
    forbid(SYS_getuid, 0, SECCOMP_RET_TRACE | 9, 0);
    CHECK_ERRNO(syscall(SYS_getuid), ENOSYS);
    pid_t child = CHECK_OK(fork());
    if (!child) ptrace(PTRACE_TRACEME, 0, 0, 0), raise(SIGSTOP), _exit(syscall(SYS_getuid) != getpid());
    CHECK_OK(wait(NULL));
    CHECK_OK(ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESECCOMP));
    CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
    CHECK(wait(&status) == child && status >> 16 == PTRACE_EVENT_SECCOMP);
    CHECK(ptrace(PTRACE_GETEVENTMSG, child, 0, &message) == 0 && message == 9);
    CHECK_OK(ptrace(PTRACE_POKEUSER, child, __builtin_offsetof(struct user_regs_struct, orig_rax), SYS_getpid));
    CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
    CHECK(wait(&status) == child && status == 0);
}

static void run_true(void) { _exit(execl("/bin/true", "true", NULL)); }

static void landlock(void) {
    __u64 handled = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_EXECUTE;
    int rules = syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0);
    if (rules < 0) return (void)puts("this host has no Landlock");
    for (const char **path = (const char *[]){"/usr", "/lib", "/lib64", "/bin", NULL}; *path; path++) {
        struct landlock_path_beneath_attr rule = {handled, open(*path, O_PATH)};
        CHECK(rule.parent_fd < 0 || syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) == 0);
    }
    CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_OK(syscall(SYS_landlock_restrict_self, rules, 0));
    CHECK_ERRNO(open("/etc/passwd", O_RDONLY), EACCES);
    CHECK_ERRNO(open("/proc/self/maps", O_RDONLY), EACCES);
    CHECK_EQ(status_of(run_true), 0);
}

MAIN(CASE(errors), CASE(traps), CASE(kills), CASE(traced), CASE(landlock))
