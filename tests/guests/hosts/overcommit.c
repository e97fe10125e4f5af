/* Says whether it may map more memory than any machine has. */
#include <stdio.h>
#include <sys/mman.h>

int main(void) {
    void *memory = mmap(NULL, 1L << 45, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    puts(memory == MAP_FAILED ? "refused" : "granted");
}
