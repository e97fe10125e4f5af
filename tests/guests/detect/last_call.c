/* With optimisation the threads' routine jumps to memset, and the block is the last that was allocated. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

char buffer[64];
size_t size = sizeof buffer;
void *volatile block;

static void *clear(void *unused) { return memset(buffer, 0, size); }

int main(void) {
    pthread_t first, second;
    pthread_create(&first, NULL, clear, NULL);
    pthread_create(&second, NULL, clear, NULL);
    pthread_join(first, NULL);
    pthread_join(second, NULL);
    block = malloc(100);
    block = NULL;
}
