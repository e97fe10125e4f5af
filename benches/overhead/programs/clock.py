"""Reads the clock as often as the argument says, and prints how often it did not go back."""
import sys
import time


def count_forward(reads: int) -> int:
    forward, last = 0, 0.0
    for _ in range(reads):
        now = time.monotonic()
        forward += now >= last
        last = now
    return forward


print(count_forward(int(sys.argv[1])))
