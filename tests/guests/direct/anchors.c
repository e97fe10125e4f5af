/* LOOP/END: runs a loop that makes no system call, until something from outside it ends the process. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "check.h"

static volatile unsigned long progress;
static useconds_t delay = 30000;

/* Its registers are the same each time round. */
static void in_memory(void) {
    __asm__ volatile("1: addq $1, %0; jmp 1b" : "+m"(progress));
}

static void forever(void) {
    for (;;) {}
}

/* The carry is all that tells one round from the next. */
static void in_flags(void) {
    __asm__ volatile("1: cmc; jnc 1b; incq %0; jmp 1b" : "+m"(progress));
}

static void in_vector(void) {
    __asm__ volatile("pcmpeqd %%xmm1, %%xmm1; pxor %%xmm2, %%xmm2; 1: psubq %%xmm1, %%xmm2; jmp 1b" ::
                         : "xmm1", "xmm2");
}

static void in_x87(void) {
    __asm__ volatile("fld1; fldz; 1: fadd %st(1), %st; jmp 1b");
}

static void in_shared_memory(void) {
    long *counter = CHECK_OK(mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    __asm__ volatile("1: addq $1, %0; jmp 1b" : "+m"(*counter));
}

__attribute__((noinline)) static void descend(int depth) {
    if (depth > 0) {
        descend(depth - 1);
        descend(depth - (depth > 20 ? depth : 2));
    }
    progress++;
}

static void recursion(void) {
    for (;;) descend(20000);
}

static void in_rep(void) {
    static char bytes[8 << 20];
    for (;; progress++) {
        void *to = bytes;
        unsigned long count = sizeof bytes;
        __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(progress) : "memory");
    }
}

/* Nested loops of a stack machine, whose counters all lie in memory. */
static void interpreter(void) {
    enum { PUSH, LOAD, STORE, ADD, BELOW, JUMP };
    static const volatile short code[] = {
        PUSH, 0, STORE, 0, LOAD, 0, PUSH, 1, ADD, 0, STORE, 0, LOAD, 0, PUSH, 50, BELOW, 4,
        LOAD, 1, PUSH,  1, ADD,  0, STORE, 1, JUMP, 0,
    };
    static volatile long variables[2], stack[4];
    for (int next = 0, top = 0;;) {
        int operation = code[next], operand = code[next + 1];
        next += 2;
        switch (operation) {
        case PUSH: stack[top++] = operand; break;
        case LOAD: stack[top++] = variables[operand]; break;
        case STORE: variables[operand] = stack[--top], progress = variables[1]; break;
        case ADD: top--, stack[top - 1] += stack[top]; break;
        case BELOW: top -= 2, next = stack[top] < stack[top + 1] ? operand : next; break;
        default: next = operand;
        }
    }
}

static char *heap;
static unsigned long heap_len;

static void in_heap(void) {
    for (unsigned long at = 0;; at = (at + 4096 * 37) % heap_len) heap[at]++, progress++;
}

static void report(int signal) {
    printf("%lu\n", progress);
    exit(signal == SIGALRM ? 0 : 1);
}

static void *sleep_and_report(void *unused) {
    usleep(delay);
    report(SIGALRM);
    return unused;
}

static void ignore(int signal) {
    (void)signal;
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } loops[] = {
        {"memory", in_memory}, {"forever", forever},  {"flags", in_flags},
        {"vector", in_vector}, {"x87", in_x87},       {"shared", in_shared_memory},
        {"rep", in_rep},       {"heap", in_heap},     {"recursion", recursion},
        {"interpreter", interpreter},
    };
    CHECK_EQ(count, 2);
    const char *name = strtok(arguments[1], "/"), *end = strtok(NULL, "/");
    if (getenv("DELAY_MS")) delay = 1000 * atoi(getenv("DELAY_MS"));
    if (!strcmp(name, "heap")) {
        heap_len = strtoul(getenv("HEAP_MB") ?: "32", NULL, 10) << 20;
        CHECK((heap = malloc(heap_len)));
        memset(heap, 1, heap_len);
    }
    /* It stands for what a storm from outside sends. */
    signal(SIGUSR1, ignore);
    if (!strcmp(end, "signal")) {
        signal(SIGALRM, report);
        struct itimerval timer = {.it_value = {delay / 1000000, delay % 1000000}};
        CHECK_OK(setitimer(ITIMER_REAL, &timer, NULL));
    } else if (!strcmp(end, "thread")) {
        pthread_t thread;
        CHECK_EQ(pthread_create(&thread, NULL, sleep_and_report, NULL), 0);
    } else if (!strcmp(end, "limit")) {
        int status, child = CHECK_OK(fork());
        if (child) {
            usleep(delay);
            CHECK_OK(prlimit(child, RLIMIT_CPU, &(struct rlimit){1, 1}, NULL));
            CHECK_OK(waitpid(child, &status, 0));
            return !WIFSIGNALED(status);
        }
    } else if (!strcmp(end, "kill")) {
        int status, child = CHECK_OK(fork());
        if (child) {
            usleep(delay);
            CHECK_OK(kill(child, SIGKILL));
            CHECK_OK(waitpid(child, &status, 0));
            return !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        }
    }
    for (unsigned i = 0; i < sizeof loops / sizeof *loops; i++)
        if (!strcmp(name, loops[i].name)) loops[i].run();
    return 2;
}
