#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/time.h>
#include <time.h>
#include <xmmintrin.h>

#include "cases.h"

static volatile sig_atomic_t count;
static siginfo_t seen[8];
static sigset_t mask_in_handler;
static volatile pid_t taker;

static void note(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    sigprocmask(SIG_BLOCK, NULL, &mask_in_handler);
    taker = gettid();
    seen[count++ % 8] = *info;
}

static sigset_t only(int signal) {
    sigset_t set;
    sigemptyset(&set);
    if (signal) sigaddset(&set, signal);
    return set;
}

static void mask(int how, int signal) {
    sigset_t set = only(signal);
    CHECK_OK(sigprocmask(how, &set, NULL));
}

static int is_blocked(int signal) {
    sigset_t set;
    sigprocmask(SIG_BLOCK, NULL, &set);
    return sigismember(&set, signal);
}

static void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    action.sa_mask = only(SIGWINCH);
    CHECK_OK(sigaction(signal, &action, NULL));
}

static void actions(void) {
    handle(SIGUSR1, note, 0);
    CHECK_OK(kill(getpid(), SIGUSR1));
    CHECK(count == 1 && seen[0].si_code == SI_USER && seen[0].si_pid == getpid());
    CHECK(sigismember(&mask_in_handler, SIGUSR1) && sigismember(&mask_in_handler, SIGWINCH));
    CHECK(!is_blocked(SIGUSR1));
    handle(SIGUSR1, note, SA_NODEFER | SA_RESETHAND);
    raise(SIGUSR1);
    CHECK(count == 2 && seen[1].si_code == SI_TKILL && !sigismember(&mask_in_handler, SIGUSR1));
    CHECK(signal(SIGUSR1, SIG_IGN) == SIG_DFL);
    raise(SIGUSR1);
    raise(SIGCHLD);
    CHECK_ERRNO(signal(SIGKILL, SIG_IGN), EINVAL);
    CHECK_ERRNO(kill(getpid(), 65), EINVAL);
    CHECK_OK(kill(getpid(), 0));
    handle(SIGUSR2, note, 0);
    CHECK_OK(kill(0, SIGUSR2));
    CHECK_EQ(count, 3);
}

static void queues(void) {
    handle(SIGUSR1, note, 0);
    handle(SIGRTMIN, note, 0);
    mask(SIG_BLOCK, SIGUSR1);
    mask(SIG_BLOCK, SIGRTMIN);
    for (int i = 0; i < 3; i++) {
        CHECK_OK(sigqueue(getpid(), SIGUSR1, (union sigval){.sival_int = i}));
        CHECK_OK(sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = i}));
    }
    mask(SIG_SETMASK, 0);
    for (int i = 0; i < count; i++) printf("%d %d\n", seen[i].si_signo, seen[i].si_int);
    CHECK_EQ(count, 4);

    sigset_t pending;
    mask(SIG_BLOCK, SIGUSR1);
    raise(SIGUSR1);
    CHECK(sigpending(&pending) == 0 && sigismember(&pending, SIGUSR1));
    signal(SIGUSR1, SIG_IGN);
    CHECK(sigpending(&pending) == 0 && !sigismember(&pending, SIGUSR1));
}

static char alternate[65536];

static void on_alternate_stack(int signal, siginfo_t *info, void *context) {
    stack_t stack;
    CHECK(alternate < (char *)&stack && (char *)&stack < alternate + sizeof alternate);
    CHECK_EQ(((ucontext_t *)context)->uc_stack.ss_sp, alternate);
    CHECK_OK(sigaltstack(NULL, &stack));
    CHECK_EQ(stack.ss_flags, SS_ONSTACK);
    CHECK_ERRNO(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL), EPERM);
    if (signal == SIGSEGV) _exit(info->si_code == SEGV_MAPERR ? 0 : 1);
    count++;
}

static int recurse(volatile char *previous) {
    volatile char frame[1000];
    frame[0] = *previous;
    return count ? recurse(frame) + frame[0] : 0;
}

static void alternate_stack(void) {
    CHECK_ERRNO(sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = 100}, NULL), ENOMEM);
    CHECK_OK(sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL));
    handle(SIGUSR1, on_alternate_stack, SA_ONSTACK);
    handle(SIGSEGV, on_alternate_stack, SA_ONSTACK);
    raise(SIGUSR1);
    CHECK_EQ(count, 1);
    stack_t stack;
    CHECK_OK(sigaltstack(NULL, &stack));
    CHECK(stack.ss_sp == alternate && stack.ss_flags == 0 && stack.ss_size == sizeof alternate);
    recurse("");
    CHECK(!"the stack never overflowed");
}

static int ends[2];

static void feed_on_third(int signal, siginfo_t *info, void *context) {
    note(signal, info, context);
    if (count % 3 == 0) CHECK_EQ(write(ends[1], "x", 1), 1);
}

static void restarting(void) {
    char byte;
    CHECK_OK(pipe(ends));
    handle(SIGALRM, note, 0);
    ualarm(2000, 2000);
    CHECK_ERRNO(read(ends[0], &byte, 1), EINTR);
    handle(SIGALRM, note, SA_RESTART);
    CHECK_ERRNO(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, -1), EINTR);
    CHECK_ERRNO(pause(), EINTR);
    struct timespec left;
    CHECK_ERRNO(nanosleep(&(struct timespec){1000, 0}, &left), EINTR);
    CHECK(0 < left.tv_sec && left.tv_sec <= 1000);
    handle(SIGALRM, feed_on_third, SA_RESTART);
    CHECK_EQ(read(ends[0], &byte, 1), 1);
    signal(SIGALRM, SIG_IGN);
    CHECK_OK(usleep(10000));
}

static void waiting(void) {
    sigset_t none = only(0), set = only(SIGALRM);
    handle(SIGALRM, note, 0);
    mask(SIG_BLOCK, SIGALRM);
    ualarm(1000, 0);
    CHECK_ERRNO(sigsuspend(&none), EINTR);
    CHECK(count == 1 && is_blocked(SIGALRM));
    raise(SIGALRM);
    CHECK_ERRNO(ppoll(NULL, 0, NULL, &none), EINTR);
    CHECK(count == 2 && is_blocked(SIGALRM));
    siginfo_t info;
    CHECK_ERRNO(sigtimedwait(&set, &info, &(struct timespec){0, 1000}), EAGAIN);
    ualarm(1000, 0);
    CHECK_EQ(sigwaitinfo(&set, &info), SIGALRM);
    CHECK(count == 2 && info.si_code == SI_KERNEL);
}

static void *take_one(void *unused) {
    sigset_t none = only(0);
    sigsuspend(&none);
    CHECK_EQ(taker, gettid());
    return unused;
}

static void between_threads(void) {
    handle(SIGUSR1, note, 0);
    mask(SIG_BLOCK, SIGUSR1);
    for (int directed = 0; directed < 2; directed++) {
        pthread_t thread;
        pthread_create(&thread, NULL, take_one, NULL);
        usleep(1000);
        CHECK_EQ(directed ? pthread_kill(thread, SIGUSR1) : kill(getpid(), SIGUSR1), 0);
        pthread_join(thread, NULL);
    }
    CHECK_EQ(count, 2);
}

static void clobber(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    CHECK_EQ(_mm_getcsr(), 0x1f80);
    __asm__ volatile("pcmpeqd %%xmm0, %%xmm0; pcmpeqd %%xmm1, %%xmm1; pcmpeqd %%xmm2, %%xmm2; fld1"
                     : : : "xmm0", "xmm1", "xmm2");
    count++;
}

/* Signals land all over a loop that makes no system call, and disturb none of its state. */
static void busy_loop(void) {
    handle(SIGALRM, clobber, 0);
    _MM_SET_ROUNDING_MODE(_MM_ROUND_DOWN);
    ualarm(200, 200);
    double sum = 0;
    long double wide = 0;
    uint64_t rounds = 0;
    for (; count < 50; rounds++) sum += 2, wide += 3;
    ualarm(0, 0);
    CHECK(sum == 2.0 * rounds && wide == 3.0L * rounds);
    CHECK_EQ(_MM_GET_ROUNDING_MODE(), _MM_ROUND_DOWN);
    printf("%lu\n", rounds);
}

static void *terminate(void *unused) {
    kill(getpid(), SIGTERM);
    _exit(0);
    return unused;
}

static void fatal(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, terminate, NULL);
    pause();
}

/* Prints a line whenever it is ready for a signal from outside: once asleep, and once busy. */
static void from_outside(void) {
    sigset_t none = only(0);
    handle(SIGUSR1, note, 0);
    mask(SIG_BLOCK, SIGUSR1);
    dprintf(1, "asleep\n");
    sigsuspend(&none);
    CHECK(seen[0].si_code == SI_USER && seen[0].si_pid == getppid());
    dprintf(1, "busy\n");
    while (count) {}
}

static void inherited(void) {
    struct sigaction action;
    for (int signal = 1; signal < 32; signal++) {
        CHECK_OK(sigaction(signal, NULL, &action));
        printf("%d %d %d\n", signal, action.sa_handler == SIG_IGN, is_blocked(signal));
    }
}

MAIN(CASE(actions), CASE(queues), CASE(alternate_stack), CASE(restarting), CASE(waiting),
     CASE(between_threads), CASE(busy_loop), CASE(fatal), CASE(from_outside), CASE(inherited))
