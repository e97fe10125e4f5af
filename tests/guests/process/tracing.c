/* ptrace, as debuggers, strace and User-Mode Linux use it. */
#define _GNU_SOURCE
#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <time.h>

#include "cases.h"

#define CALL_STOP (SIGTRAP | 0x80)
#define EVENT(name) (SIGTRAP | PTRACE_EVENT_##name << 8)
#define DEBUG_REGISTER(number) offsetof(struct user, u_debugreg[number])

static int status_of(pid_t tid) {
    int status;
    CHECK_EQ(waitpid(tid, &status, __WALL), tid);
    return status;
}

#define EXPECT_STOP(tid, code) CHECK_EQ(status_of(tid), (code) << 8 | 0x7f)
#define RESUME_TO(request, tid, signal, code) \
    do {                                      \
        CHECK_OK(ptrace(request, tid, 0, signal)); \
        EXPECT_STOP(tid, code);               \
    } while (0)

static void finish(pid_t child, int code) {
    CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
    CHECK_EQ(status_of(child), code << 8);
}

/* The child has stopped before `body`, whose result is its status. */
static pid_t start(int (*body)(void), int options) {
    pid_t child = CHECK_OK(fork());
    if (!child) {
        CHECK_OK(ptrace(PTRACE_TRACEME, 0, 0, 0));
        kill(getpid(), SIGSTOP);
        _exit(body());
    }
    EXPECT_STOP(child, SIGSTOP);
    CHECK_OK(ptrace(PTRACE_SETOPTIONS, child, 0, options | PTRACE_O_TRACESYSGOOD));
    return child;
}

static struct user_regs_struct registers_of(pid_t tid) {
    struct user_regs_struct registers;
    CHECK_OK(ptrace(PTRACE_GETREGS, tid, 0, &registers));
    return registers;
}

static long message_of(pid_t tid) {
    long message;
    CHECK_OK(ptrace(PTRACE_GETEVENTMSG, tid, 0, &message));
    return message;
}

static void set_register(pid_t tid, size_t offset, long value) { CHECK_OK(ptrace(PTRACE_POKEUSER, tid, offset, value)); }
#define SET(tid, name, value) set_register(tid, offsetof(struct user_regs_struct, name), value)

static int three_calls(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return syscall(SYS_getppid, 7) == getpid() && syscall(SYS_close, 0) == 99 ? 3 : 4;
}

static void calls(void) {
    pid_t child = start(three_calls, 0);
    struct __ptrace_syscall_info info;
    /* Only a host whose clock has no vDSO shows that call. */
    do RESUME_TO(PTRACE_SYSCALL, child, 0, CALL_STOP);
    while (registers_of(child).orig_rax == SYS_clock_gettime);
    CHECK_EQ(registers_of(child).rax, -ENOSYS);
    CHECK_EQ(ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof info, &info), 80);
    CHECK(info.op == PTRACE_SYSCALL_INFO_ENTRY && info.entry.nr == SYS_getppid && info.entry.args[0] == 7);
    SET(child, orig_rax, SYS_getpid);
    RESUME_TO(PTRACE_SYSCALL, child, 0, CALL_STOP);
    CHECK_EQ(registers_of(child).rax, child);
    RESUME_TO(PTRACE_SYSCALL, child, 0, CALL_STOP);
    RESUME_TO(PTRACE_SYSCALL, child, 0, CALL_STOP);
    RESUME_TO(PTRACE_SYSEMU, child, 0, CALL_STOP);
    CHECK_EQ(registers_of(child).orig_rax, SYS_close);
    SET(child, rax, 99);
    finish(child, 3);
}

static volatile int handled;
static void note(int signal) { handled = signal; }

static int raise_two(void) {
    signal(SIGUSR2, note);
    raise(SIGTERM);
    raise(SIGWINCH);
    return handled;
}

static void signals(void) {
    pid_t child = start(raise_two, 0);
    siginfo_t info;
    RESUME_TO(PTRACE_CONT, child, 0, SIGTERM);
    CHECK_OK(ptrace(PTRACE_GETSIGINFO, child, 0, &info));
    CHECK(info.si_code == SI_TKILL && info.si_pid == child);
    RESUME_TO(PTRACE_CONT, child, 0, SIGWINCH);
    RESUME_TO(PTRACE_SINGLESTEP, child, SIGUSR2, SIGTRAP);
    CHECK_EQ(registers_of(child).rip, note);
    finish(child, SIGUSR2);
}

static int __attribute__((noipa)) twice(int number) { return 2 * number; }
static int call_twice(void) { return twice(4); }

static void breakpoints(void) {
    pid_t child = start(call_twice, 0);
    long code = ptrace(PTRACE_PEEKTEXT, child, twice, 0);
    CHECK_OK(ptrace(PTRACE_POKETEXT, child, twice, (code & ~0xffL) | 0xcc));
    RESUME_TO(PTRACE_CONT, child, 0, SIGTRAP);
    CHECK_EQ(registers_of(child).rip, (long)twice + 1);
    char path[64];
    sprintf(path, "/proc/%d/mem", child);
    CHECK_EQ(pwrite(CHECK_OK(open(path, O_RDWR)), &code, 1, (long)twice), 1);
    SET(child, rip, (long)twice);
    SET(child, rdi, 21);
    RESUME_TO(PTRACE_SINGLESTEP, child, 0, SIGTRAP);
    CHECK(registers_of(child).rip - (long)twice - 1 < 8 && !(registers_of(child).eflags & 0x100));
    CHECK_ERRNO(ptrace(PTRACE_POKEDATA, child, 8, 0), EIO);
    finish(child, 42);
}

static int compare_and_copy(void) {
    char bytes[] = "abcde", *to = bytes;
    const char *from = "abXYZW";
    long count = 4;
    __asm__ volatile("int3; repe cmpsb; inc %%rcx; rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory", "cc");
    return memcmp(bytes, "abcYZ", 5);
}

static void rounds(void) {
    pid_t child = start(compare_and_copy, 0);
    RESUME_TO(PTRACE_CONT, child, 0, SIGTRAP);
    long first = registers_of(child).rip, steps[][2] = {{0, 3}, {0, 2}, {2, 1}, {5, 2}, {5, 1}, {7, 0}};
    for (int step = 0; step < 6; step++) {
        RESUME_TO(PTRACE_SINGLESTEP, child, 0, SIGTRAP);
        CHECK_EQ(registers_of(child).rip - first, steps[step][0]);
        CHECK_EQ(registers_of(child).rcx, steps[step][1]);
    }
    finish(child, 0);
}

static volatile int words[4];
static int touch_words(void) {
    for (int index = 0; index < 4; index++) words[index] = words[2] + twice(index);
    return words[3];
}

static void debug_registers(void) {
    pid_t child = start(touch_words, 0);
    set_register(child, DEBUG_REGISTER(0), (long)twice);
    set_register(child, DEBUG_REGISTER(1), (long)&words[2]);
    set_register(child, DEBUG_REGISTER(7), 1 | 4 | 0xd << 20);
    for (int stop = 0; stop < 5; stop++) {
        RESUME_TO(PTRACE_CONT, child, 0, SIGTRAP);
        CHECK_EQ(ptrace(PTRACE_PEEKUSER, child, DEBUG_REGISTER(6), 0) & 15, stop == 3 ? 2 : 1);
        CHECK_EQ((int)ptrace(PTRACE_PEEKDATA, child, &words[2], 0), stop < 3 ? 0 : 4);
    }
    finish(child, 10);
}

static int trap_with_vector(void) {
    long value = 5;
    __asm__ volatile("movq %0, %%xmm3; int3; movq %%xmm3, %0" : "+r"(value) : : "xmm3");
    return value;
}

static void vector_registers(void) {
    static uint64_t image[2048];
    struct iovec vector = {image, sizeof image};
    struct user_fpregs_struct legacy;
    pid_t child = start(trap_with_vector, 0);
    RESUME_TO(PTRACE_CONT, child, 0, SIGTRAP);
    CHECK_OK(ptrace(PTRACE_GETFPREGS, child, 0, &legacy));
    legacy.xmm_space[12] += 1;
    CHECK_OK(ptrace(PTRACE_SETFPREGS, child, 0, &legacy));
    CHECK_OK(ptrace(PTRACE_GETREGSET, child, NT_X86_XSTATE, &vector));
    CHECK(vector.iov_len > 512 && (image[58] & 3) == 3);
    image[26] *= 2;
    CHECK_OK(ptrace(PTRACE_SETREGSET, child, NT_X86_XSTATE, &vector));
    finish(child, 12);
}

enum { MANY_STOPS = 100 };
static int news[2];

static int trap_often(void) {
    for (long round = 0; round < MANY_STOPS; round++) {
        long general = round, vector = round;
        __asm__ volatile("movq %1, %%xmm3; int3; movq %%xmm3, %1" : "+b"(general), "+c"(vector) : : "xmm3");
        CHECK(general == round + 1 && vector == 2 * round && handled == (round % 2 ? SIGUSR2 : 0));
        handled = 0;
        CHECK_EQ(write(news[1], "!", 1), 1);
    }
    return 0;
}

/* Requests that a tracer makes at every stop come to be answered with no word to the kernel. */
static void many_stops(void) {
    static uint64_t image[2048], bad[2048];
    CHECK_OK(pipe(news));
    signal(SIGUSR2, note);
    pid_t child = start(trap_often, 0);
    CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
    for (unsigned long round = 0; round < MANY_STOPS; round++) {
        EXPECT_STOP(child, SIGTRAP);
        siginfo_t info;
        struct iovec vector = {image, sizeof image};
        struct user_regs_struct registers = registers_of(child), wrong = registers;
        CHECK_OK(ptrace(PTRACE_GETSIGINFO, child, 0, &info));
        CHECK_OK(ptrace(PTRACE_GETREGSET, child, NT_X86_XSTATE, &vector));
        CHECK(info.si_code == SI_KERNEL && registers.rbx == round && image[26] == round && vector.iov_len < sizeof image);
        registers.rbx++, image[26] *= 2;
        CHECK_OK(ptrace(PTRACE_SETREGS, child, 0, &registers));
        CHECK_OK(ptrace(PTRACE_SETREGSET, child, NT_X86_XSTATE, &vector));
        memcpy(bad, image, sizeof image);
        switch (round % 10) {
        case 1: CHECK_EQ(registers_of(child).rbx, round + 1); break;
        case 2: CHECK_ERRNO(ptrace(PTRACE_GETREGS, getpid(), 0, &wrong), ESRCH); break;
        case 3: CHECK_ERRNO(ptrace(PTRACE_CONT, child, 0, 65), EIO); break;
        case 4: CHECK_ERRNO(ptrace(PTRACE_GETSIGINFO, child, 0, NULL), EFAULT); break;
        case 5: wrong = registers, wrong.fs_base = -1; CHECK_ERRNO(ptrace(PTRACE_SETREGS, child, 0, &wrong), EIO); break;
        case 6: bad[65] = 1, vector.iov_base = bad; CHECK_ERRNO(ptrace(PTRACE_SETREGSET, child, NT_X86_XSTATE, &vector), EINVAL); break;
        case 7:
            image[26] = -1;
            CHECK_OK(ptrace(PTRACE_GETREGSET, child, NT_X86_XSTATE, &vector));
            CHECK_EQ(image[26], 2 * round);
        }
        CHECK_OK(ptrace(PTRACE_CONT, child, 0, round % 2 ? SIGUSR2 : 0));
        /* The tracee must run although its tracer does not wait for it. */
        CHECK_EQ(read(news[0], &(char){0}, 1), 1);
    }
    CHECK_EQ(status_of(child), 0);
}

static void *run_true(void *unused) { return execl("/bin/true", "true", NULL), unused; }

static int make_family(void) {
    sigset_t all;
    pthread_t thread;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    if (!vfork()) _exit(5);
    int status;
    CHECK(wait(&status) > 0 && status == 5 << 8);
    pthread_create(&thread, NULL, run_true, NULL);
    return pause();
}

static void events(void) {
    pid_t child = start(make_family, PTRACE_O_TRACEVFORK | PTRACE_O_TRACEVFORKDONE | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC);
    RESUME_TO(PTRACE_CONT, child, 0, EVENT(VFORK));
    pid_t grandchild = message_of(child);
    EXPECT_STOP(grandchild, SIGSTOP);
    CHECK_OK(ptrace(PTRACE_SETOPTIONS, grandchild, 0, PTRACE_O_TRACEEXIT));
    RESUME_TO(PTRACE_CONT, grandchild, 0, EVENT(EXIT));
    CHECK_EQ(message_of(grandchild), 5 << 8);
    finish(grandchild, 5);
    RESUME_TO(PTRACE_CONT, child, 0, EVENT(VFORK_DONE));
    RESUME_TO(PTRACE_CONT, child, 0, EVENT(CLONE));
    pid_t thread = message_of(child);
    EXPECT_STOP(thread, SIGSTOP);
    CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
    CHECK_OK(ptrace(PTRACE_CONT, thread, 0, 0));
    EXPECT_STOP(child, EVENT(EXEC));
    CHECK_EQ(message_of(child), thread);
    finish(child, 0);
    CHECK_ERRNO(wait(NULL), ECHILD);
}

static int told[2], go[2];

static void *exec_when_told(void *unused) {
    pid_t tid = gettid();
    CHECK_OK(write(told[1], &tid, sizeof tid));
    CHECK_EQ(read(go[0], &tid, 1), 1);
    return run_true(unused);
}

/* What was asked of the old leader must not reach the thread that takes its id. */
static void replaced_leader(void) {
    static char noise[200000];
    int source = CHECK_OK(open("/dev/urandom", O_RDONLY));
    CHECK_OK(pipe(told) | pipe(go));
    for (int round = 0; round < 30; round++) {
        pthread_t unused;
        pid_t thread, child = CHECK_OK(fork());
        if (!child) pthread_create(&unused, NULL, exec_when_told, NULL), pause();
        CHECK_OK(read(told[0], &thread, sizeof thread));
        CHECK_OK(ptrace(PTRACE_SEIZE, child, 0, PTRACE_O_TRACEEXEC));
        CHECK_OK(ptrace(PTRACE_SEIZE, thread, 0, PTRACE_O_TRACEEXEC));
        RESUME_TO(PTRACE_INTERRUPT, child, 0, EVENT(STOP));
        usleep(3000);
        struct user_regs_struct registers = registers_of(child);
        CHECK_OK(ptrace(PTRACE_PEEKUSER, child, 0, 0));
        CHECK_OK(ptrace(PTRACE_SETREGS, child, 0, &registers));
        CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
        CHECK_OK(write(go[1], "", 1));
        CHECK_OK(read(source, noise, sizeof noise));
        EXPECT_STOP(child, EVENT(EXEC));
        finish(child, 0);
    }
}

static void await_state(pid_t pid, char wanted) {
    char path[64], state = 0;
    sprintf(path, "/proc/%d/stat", pid);
    while (state != wanted) {
        FILE *file = fopen(path, "r");
        CHECK_EQ(fscanf(file, "%*d %*s %c", &state), 1);
        fclose(file);
        usleep(1000);
    }
}

static void *collect(void *child) {
    EXPECT_STOP(*(pid_t *)child, EVENT(STOP));
    return NULL;
}

static void job_control(void) {
    int ends[2];
    char byte;
    CHECK_OK(pipe(ends));
    pid_t child = CHECK_OK(fork());
    if (!child) _exit(read(ends[0], &byte, 1) == 1 ? byte : 1);
    await_state(child, 'S');
    CHECK_OK(ptrace(PTRACE_SEIZE, child, 0, 0));
    CHECK_ERRNO(ptrace(PTRACE_CONT, child, 0, 0), ESRCH);
    CHECK_OK(ptrace(PTRACE_INTERRUPT, child, 0, 0));
    pthread_t collector;
    pthread_create(&collector, NULL, collect, &child);
    pthread_join(collector, NULL);
    CHECK(registers_of(child).orig_rax == SYS_read && registers_of(child).rax == -512UL);
    kill(child, SIGSTOP);
    RESUME_TO(PTRACE_CONT, child, 0, SIGSTOP);
    RESUME_TO(PTRACE_CONT, child, SIGSTOP, SIGSTOP | PTRACE_EVENT_STOP << 8);
    CHECK_OK(ptrace(PTRACE_LISTEN, child, 0, 0));
    CHECK_ERRNO(ptrace(PTRACE_CONT, child, 0, 0), ESRCH);
    kill(child, SIGCONT);
    EXPECT_STOP(child, EVENT(STOP));
    RESUME_TO(PTRACE_CONT, child, 0, SIGCONT);
    CHECK_OK(ptrace(PTRACE_DETACH, child, 0, 0));
    CHECK_EQ(write(ends[1], "\7", 1), 1);
    CHECK_EQ(status_of(child), 7 << 8);
}

static int sleep_long(void) { return nanosleep(&(struct timespec){100, 0}, NULL); }

static void restarting(void) {
    pid_t child = start(sleep_long, 0);
    CHECK_OK(ptrace(PTRACE_CONT, child, 0, 0));
    await_state(child, 'S');
    kill(child, SIGCHLD);
    EXPECT_STOP(child, SIGCHLD);
    CHECK_EQ(registers_of(child).rax, -516);
    RESUME_TO(PTRACE_SYSCALL, child, 0, CALL_STOP);
    CHECK_EQ(registers_of(child).orig_rax, SYS_restart_syscall);
    kill(child, SIGKILL);
    CHECK_EQ(status_of(child), SIGKILL);
}

static void tracer_ends(void) {
    int ends[2];
    char byte;
    CHECK_OK(pipe(ends));
    pid_t tracer = CHECK_OK(fork());
    if (!tracer) start(pause, PTRACE_O_EXITKILL), _exit(0);
    close(ends[1]);
    CHECK_EQ(read(ends[0], &byte, 1), 0);
    CHECK_EQ(status_of(tracer), 0);
}

MAIN(CASE(calls), CASE(signals), CASE(breakpoints), CASE(debug_registers), CASE(vector_registers), CASE(events),
     CASE(many_stops), CASE(replaced_leader), CASE(job_control), CASE(rounds), CASE(restarting), CASE(tracer_ends))
