/* Leaks a block that ends in the header of a free chunk, long after its arena was made. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void *volatile kept[3];

static void *leak(void *unused) {
    kept[0] = malloc(60000);
    kept[1] = malloc(100);
    free(kept[0]);
    for (int i = 0; i < 400; i++) usleep(2000);
    kept[0] = malloc(5000);
    kept[0] = NULL;
    /* This sorts the rest of the chunk into a large bin. */
    kept[2] = malloc(100000);
    return unused;
}

int main(void) {
    pthread_t thread;
    return pthread_create(&thread, NULL, leak, NULL) || pthread_join(thread, NULL);
}
