/* Prints what the processor and the standard streams tell a program. */
#include <immintrin.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <x86intrin.h>

#include "check.h"

int main(void) {
    unsigned long long random = 0;
    if (__builtin_cpu_supports("rdrnd")) CHECK(_rdrand64_step(&random));
    printf("%llu %llx %lx\n", __rdtsc(), random, *(unsigned long *)getauxval(AT_RANDOM));
    CHECK_EQ(getrandom(&random, sizeof random, GRND_NONBLOCK), sizeof random);
    printf("%llx\n", random);
    for (int fd = 0; fd < 3; fd++) {
        struct stat status;
        CHECK_OK(fstat(fd, &status));
        printf("%d %o %ld\n", isatty(fd), status.st_mode, lseek(fd, 0, SEEK_CUR));
    }
}
