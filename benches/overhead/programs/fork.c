/* Fills a heap of so many MB, and prints the seconds that it then takes to fork a child and wait for its exit. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { FORKS = 20 };

char *heap;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    size_t len = argc == 2 ? (size_t)atol(argv[1]) << 20 : 0;
    if (!(heap = malloc(len))) return 1;
    memset(heap, 1, len);
    double start = now();
    for (int round = 0; round < FORKS; round++) {
        pid_t child = fork();
        if (child == 0) _exit(0);
        if (child < 0 || waitpid(child, NULL, 0) != child) return 1;
    }
    printf("%.6f\n", (now() - start) / FORKS);
}
