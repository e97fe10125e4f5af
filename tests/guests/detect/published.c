/* It has no race: one thread fills a word, publishes it from code with no debug information, and goes on with its own parts. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

void publish(atomic_int *flag);
__asm__(".pushsection .text.publish, \"ax\"\n publish: movl $1, (%rdi); ret\n .popsection");

static volatile union {
    long whole;
    struct {
        char own_byte;
        short own, theirs;
    };
} word;
static atomic_int is_ready;

static void *take(void *unused) {
    do usleep(20000);
    while (!atomic_load_explicit(&is_ready, memory_order_acquire));
    return (void *)(long)word.theirs;
}

int main(void) {
    pthread_t taker;
    pthread_create(&taker, NULL, take, NULL);
    word.whole = -1;
    publish(&is_ready);
    word.own = word.own_byte = 7;
    return pthread_join(taker, NULL);
}
