/* Large processes that mostly sleep, while their parent changes their memory in every way that another process can.
 * It prints the number of each round, until the file "stop" exists. */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHILDREN = 6, PAGES = 300, WORDS = 512 };

static long heap[PAGES][WORDS], *view;
static int orders[CHILDREN][2], answers[2];
static pid_t pids[CHILDREN];

static void count_signal(int signal) { heap[0][1] += signal; }

static void start(int child) {
    pids[child] = fork();
    assert(pids[child] >= 0);
    if (pids[child]) return;
    for (long round; read(orders[child][0], &round, sizeof round) > 0;) {
        long sum = heap[0][1] + (*view += round);
        for (int page = 0; page < PAGES; page++) sum += heap[page][0]++;
        assert(write(answers[1], &sum, sizeof sum) > 0);
    }
    _exit(1);
}

static void end(int child) { assert(kill(pids[child], SIGKILL) == 0 && waitpid(pids[child], 0, 0) > 0); }

int main(void) {
    int file = open("state", O_RDWR | O_CREAT, 0600);
    assert(ftruncate(file, 4096) == 0 && pipe(answers) == 0);
    view = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count_signal, .sa_flags = SA_RESTART}, 0);
    for (int page = 0; page < PAGES; page++) heap[page][0] = page;
    for (int child = 0; child < CHILDREN; child++) assert(pipe(orders[child]) == 0), start(child);
    for (long round = 0, sum; access("stop", F_OK); round++) {
        int child = round % CHILDREN;
        struct iovec from = {&round, sizeof round}, to = {heap[round % PAGES], sizeof round};
        switch (round % 5) {
        case 0: assert(kill(pids[child], SIGUSR1) == 0); break;
        case 1: assert(process_vm_writev(pids[child], &from, 1, &to, 1, 0) > 0); break;
        case 2: assert(ftruncate(file, 0) == 0 && ftruncate(file, 4096) == 0); break;
        case 3: end(child), start(child); break;
        }
        assert(write(orders[child][1], &round, sizeof round) > 0 && read(answers[0], &sum, sizeof sum) > 0);
        printf("round %ld %ld\n", round, sum);
        fflush(stdout);
    }
    for (int child = 0; child < CHILDREN; child++) end(child);
}
