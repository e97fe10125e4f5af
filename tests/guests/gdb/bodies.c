/* Calls one function many times, with floating point in registers and in memory. */
#include <math.h>

struct body {
    float mass;
    double place[2];
};
double total;

__attribute__((noipa)) void move(struct body *body, double step, int round) {
    body->place[1] += step;
    total += round == 2000 ? NAN : step;
}

int main(void) {
    struct body body = {0};
    for (int round = 0; round < 3000; round++) {
        body.mass = round / 10.0;
        move(&body, round * 0.5, round);
    }
}
