"""Gives each of so many workers twenty sums of this length."""

import multiprocessing
import sys


def total(length: int) -> int:
    return sum(number * number % 7 for number in range(length))


if __name__ == "__main__":
    workers, length = map(int, sys.argv[1:])
    with multiprocessing.Pool(workers) as pool:
        print(sum(pool.map(total, [length] * 20 * workers, chunksize=1)))
