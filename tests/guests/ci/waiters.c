/* One child waits all the time with a number in a vector register, and another is woken again and again. */
#include <assert.h>
#include <poll.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static double read_holding(int from, double held) {
    char byte;
    long result = SYS_read;
    __asm__ volatile("syscall" : "+a"(result), "+x"(held) : "D"(from), "S"(&byte), "d"(1) : "rcx", "r11", "memory");
    return result > 0 ? held : 0;
}

int main(void) {
    int pipes[2][2];
    for (int child = 0; child < 2; child++) {
        assert(pipe(pipes[child]) == 0);
        if (fork()) continue;
        double sum = 0;
        for (int left = child ? 300 : 1; left; left--) sum += read_holding(pipes[child][0], 1.5);
        return printf("%g\n", sum) < 0;
    }
    for (int round = 0; round < 300; round++) assert(write(pipes[1][1], "", 1) == 1), poll(0, 0, 2);
    assert(wait(0) > 0 && write(pipes[0][1], "", 1) == 1 && wait(0) > 0);
}
