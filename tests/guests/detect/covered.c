/* Each line with a comment runs as often as that says, in the two processes together. */
#include <sys/wait.h>
#include <unistd.h>

volatile int sum;

__attribute__((noinline)) void add(int amount) {
    sum += amount; // RUNS 10
}

__attribute__((noinline)) void never(void) {
    sum = -1; // RUNS 0
}

int main(int argc, char **argv) {
    (void)argv;
    fork(); // RUNS 1
    for (int turn = 0; turn < 4 + argc; turn++) {
        add(turn); // RUNS 10
    }
    if (argc > 5) {
        never(); // RUNS 0
    }
    wait(NULL); // RUNS 2
    return 0;
}
