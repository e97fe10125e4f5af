/* Runs directly for a while, past two bytes that a test can turn into rdtsc. */
#include <stdio.h>

int main(void) {
    unsigned long sum = 0;
    for (int round = 0; round < 4; round++) {
        for (volatile int work = 0; work < 20000000; work++) {}
        unsigned long value = 0;
        __asm__ volatile("movabs $0x1122334455667788, %%rdx; nop; nop" : "+a"(value) : : "rdx");
        sum += value;
    }
    printf("%lu\n", sum);
}
