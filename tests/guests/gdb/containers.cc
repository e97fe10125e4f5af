// Values that are hard to read without a pretty-printer.
#include <vassert.h>

#include <vector>

std::vector<int> primes{2, 3, 5};
int calls;

int count() {
    return ++calls;
}

int main() {
    VASSERT(primes.empty());
}
