/* Long runs of system calls that fill all kinds of memory, with assertions between them. A timer, a
 * thread and a child interrupt them. Each round ends with a call of getppid that has its number. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <vassert.h>

#include "check.h"

#define ROUNDS 6000

static volatile unsigned long signals, sum;
static char large[400000];

static void on_timer(int number) { signals += number; }

static long long now(void) {
    struct timespec time;
    CHECK_OK(clock_gettime(CLOCK_REALTIME, &time));
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* The instruction after its system call is at `returned`. */
__attribute__((noipa)) void end_round(long round) {
    long number = SYS_getppid;
    __asm__ volatile("syscall\n.globl returned\nreturned:" : "+a"(number) : "D"(round) : "rcx", "r11");
}

static void *read_clock(void *unused) {
    for (int i = 0; i < ROUNDS; i++) sum += now();
    return unused;
}

int main(void) {
    int random = CHECK_OK(open("/dev/urandom", O_RDONLY)), file = CHECK_OK(memfd_create("calls", 0));
    CHECK_OK(ftruncate(file, 4096));
    char on_stack[100], *on_heap = malloc(100);
    char *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *mapped = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char *places[] = {on_stack, on_heap, shared, large};
    signal(SIGALRM, on_timer);
    CHECK_OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 1000}}, NULL));
    pthread_t thread;
    for (long round = 0; round < ROUNDS; round++) {
        char *place = round % 500 == 7 ? mapped : places[round % 4];
        CHECK_OK(read(random, place, 1 + round % 100));
        for (int i = *place & 31; i > 0; i--) sum += i;
        sum += now();
        if (round % 700 == 9) CHECK_OK(read(random, large, round * 65));
        if (round % 100 == 3) CHECK_OK(readlink("/proc/self/cwd", on_stack, sizeof on_stack));
        if (round == 4000) CHECK_EQ(pthread_create(&thread, NULL, read_clock, NULL), 0);
        if (round == 5000 && CHECK_OK(fork()) == 0) _exit(read_clock(NULL) != NULL);
        VASSERT(round >= 0);
        VASSERT_MSG(round % 450 != 449, "round %ld at %lld", round, now());
        if (round % 333 == 0) VASSERT_LOG("round %ld", round);
        end_round(round);
    }
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_OK(wait(NULL));
    printf("%lu %lu\n", sum, signals);
    return 0;
}
