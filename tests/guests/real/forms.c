/* Each form of instruction does the same to a shared file as to private memory. */
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>

#include "check.h"

enum { LEN = 8192, ROUNDS = 40 };

struct state {
    uint64_t a, b, c, d, si, flags;
};

/* The memory is at rdi. */
#define FORM(text)                                                                                          \
    __asm__ volatile("lea -128(%%rsp), %%rsp; movq %%rax, %%xmm0; movq %%rbx, %%xmm1; cmp %%rax, %%rbx;" text \
                     "; pushfq; pop %[flags]; lea 128(%%rsp), %%rsp"                                        \
                     : "+a"(s.a), "+b"(s.b), "+c"(s.c), "+d"(s.d), "+S"(s.si), [flags] "=&r"(s.flags)       \
                     : "D"(memory + 1024)                                                                   \
                     : "memory", "cc", "xmm0", "xmm1", "r8", "r9");                                         \
    hash = (hash ^ s.a ^ 3 * s.b ^ 5 * s.c ^ 7 * s.d ^ 9 * s.si ^ (s.flags & 0x41)) * 0x9e3779b97f4a7c15;   \
    s.a += hash, s.b ^= hash >> 7, s.c -= hash >> 13, s.d += hash >> 29

static __attribute__((noinline)) uint64_t exercise(char *memory, uint64_t hash) {
    struct state s = {hash, hash * 3, hash * 5, hash * 7, hash * 11, 0};
    FORM("mov %%rax, (%%rdi); mov %%ch, 9(%%rdi); movw $77, 11(%%rdi); mov %%esi, 4(%%rdi)");
    FORM("adc (%%rdi), %%rcx; mov 3(%%rdi), %%ah; movswq 9(%%rdi), %%rsi; sbb 1(%%rdi), %%eax");
    FORM("seto 16(%%rdi); setc 17(%%rdi); sets 18(%%rdi); setp 19(%%rdi); cmovl 16(%%rdi), %%rdx");
    FORM("adc %%rsi, 24(%%rdi); rclb 25(%%rdi); shl %%cl, %%al; notw 26(%%rdi); sub %%dh, 27(%%rdi)");
    FORM("shldq $5, %%rdx, 24(%%rdi); lock negl 28(%%rdi); lock orb %%bl, 30(%%rdi)");
    FORM("xchg %%rsi, 32(%%rdi); xchg %%ah, 33(%%rdi); lock xadd %%rcx, 32(%%rdi); xadd %%dx, 36(%%rdi)");
    FORM("lock cmpxchg %%rbx, 40(%%rdi); lock cmpxchg %%rdx, 40(%%rdi)");
    FORM("lock cmpxchg8b 48(%%rdi); lock cmpxchg8b 48(%%rdi)");
    FORM("lock cmpxchg16b 64(%%rdi); lock cmpxchg16b 64(%%rdi)");
    FORM("movsbq %%al, %%rax; lock btc %%rax, 128(%%rdi); adc %%rdx, %%rdx; bt %%eax, 128(%%rdi); adc %%rdx, %%rdx");
    FORM("movsbl %%cl, %%ecx; bts %%cx, 128(%%rdi); adc %%rdx, %%rdx; btrl $9, 128(%%rdi); adc %%rdx, %%rdx");
    FORM("movzbl %%bl, %%esi; add %%rax, 256(%%rdi,%%rsi,8); mov %%rdi, %%r8; mov 256(%%r8,%%rsi,8), %%r8; xor %%r8, %%rdx");
    FORM("mulq 24(%%rdi); imul $7, 8(%%rdi), %%rsi; cmpb $3, 5(%%rdi)");
    FORM("movdqu %%xmm0, 161(%%rdi); paddq 160(%%rdi), %%xmm1; movhps %%xmm1, 176(%%rdi); movq %%xmm1, %%rdx");
    FORM("maskmovdqu %%xmm1, %%xmm0; movnti %%rcx, 184(%%rdi); pextrw $1, %%xmm0, 192(%%rdi)");
    FORM("movq %%rax, %%mm1; movq %%rbx, %%mm2; maskmovq %%mm1, %%mm2; emms");
    FORM("mov %%rdi, %%r8; sub %%fs:0, %%r8; lock xadd %%rax, %%fs:240(%%r8); add %%fs:241(%%r8), %%rcx");
    FORM("mov %%rdi, %%r8; mov $3000, %%ecx; lea 700(%%rdi), %%rdi; lea 1(%%rdi), %%rsi; repe cmpsb; mov %%r8, %%rdi; sub %%rdi, %%rsi");
    FORM("fildq (%%rdi); fstpt 200(%%rdi); fldt 200(%%rdi); fistpq 216(%%rdi)");
    FORM("pushq 216(%%rdi); popq 224(%%rdi)");
    FORM("mov %%rdi, %%r8; lea -100(%%rdi), %%rsi; mov $90, %%ecx; std; rep movsq; cld; stosl; mov %%r8, %%rdi; xor %%esi, %%esi");
    FORM("mov %%rsp, %%r9; lea -512(%%rdi), %%rsp; push %%rax; call 1f; jmp 2f; 1: ret; 2: pop %%rbx; mov %%r9, %%rsp");
    FORM("lea 1f(%%rip), %%r8; mov %%r8, 232(%%rdi); jmp *232(%%rdi); 1:");
    return hash;
}

int main(void) {
    static _Alignas(64) char own[LEN], stored[LEN];
    int fd = CHECK_OK(open("data", O_RDWR | O_CREAT | O_TRUNC, 0666));
    CHECK_OK(ftruncate(fd, LEN));
    char *shared = CHECK_OK(mmap(NULL, LEN, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        CHECK_EQ(exercise(shared, round * 0x123456789abcdef), exercise(own, round * 0x123456789abcdef));
        CHECK_EQ(pread(fd, stored, LEN, 0), LEN);
        CHECK(memcmp(stored, own, LEN) == 0);
    }
}
