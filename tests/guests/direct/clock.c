/* Reads the clock often, which a thread that runs directly does with no trap. */
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>

#include "check.h"

unsigned counter(void);
/* The unknown bytes before its page keep that from being masked, so the counter is hidden. */
__asm__(".pushsection .text.counter, \"ax\"\n .balign 4096, 0xcc\n .skip 4096, 6\n"
        "counter: .cfi_startproc\n rdtsc; ret\n .cfi_endproc\n .balign 4096, 0xcc\n .popsection");

static unsigned long sum;
static volatile sig_atomic_t signals;

static void count_signal(int signal) { signals++; }

/* It is kept from the page of the start-up code, which has no unwind tables and may have to be translated. */
__attribute__((noinline, aligned(4096))) static void read_clocks(int count) {
    static long last;
    for (int round = 0; round < count; round++) {
        struct timespec now;
        struct timeval day;
        CHECK_OK(clock_gettime(CLOCK_MONOTONIC, &now));
        CHECK(now.tv_sec * 1000000000 + now.tv_nsec >= last);
        last = now.tv_sec * 1000000000 + now.tv_nsec;
        CHECK_OK(gettimeofday(&day, NULL));
        sum = sum * 31 + last + day.tv_usec + time(NULL);
        for (volatile int work = 0; work < 1000; work++) {}
    }
}

int main(int argc, char **argv) {
    pid_t parent = getpid(), sender = 0;
    signal(SIGUSR1, count_signal);
    if (strcmp(argv[1], "signals") == 0 && (sender = fork()) == 0) {
        while (kill(parent, SIGUSR1) == 0) usleep(200);
        _exit(0);
    }
    for (int round = 0; round < 3 || (sender && signals < 20); round++) {
        /* The page of the counter proves hot, and is still needed once the clock has been read for long. */
        for (int read = 0; strcmp(argv[1], "counter") == 0 && read < 300; read++) sum += counter();
        read_clocks(10000);
        sum += counter();
        CHECK(clock_gettime(1000, &(struct timespec){}) == -1 && errno == EINVAL);
    }
    if (sender) CHECK(kill(sender, SIGKILL) == 0 && waitpid(sender, NULL, 0) == sender);
    printf("%lx\n", sum);
}
