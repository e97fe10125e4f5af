// Ways to crash, and ways that only look like it.
#include <cassert>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <unistd.h>

int *volatile nowhere;
static sigjmp_buf back;

static void fault() {
    *nowhere = 1; // the fault
}

int main(int, char **argv) {
    std::string how = argv[1];
    if (how == "exit-in-handler") signal(SIGSEGV, [](int) { _exit(3); });
    if (how == "abort-in-handler") signal(SIGSEGV, [](int) { abort(); });
    if (how == "recover") signal(SIGSEGV, [](int) { siglongjmp(back, 1); });
    if (how == "terminated") raise(SIGTERM);
    if (how == "quote") return fputs("log: thread 'a' panicked at b.rs:1:1:\nERROR: AddressSanitizer: x\n", stderr) < 0;
    assert(how != "assert"); // the assert
    if (how == "throw") throw std::runtime_error("<b>thrown</b>"); // the throw
    if (!sigsetjmp(back, 1)) fault();
}
