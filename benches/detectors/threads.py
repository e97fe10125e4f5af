"""Threads that hash and compress what a queue gives them."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor


def work(number: int) -> int:
    text = " ".join(str(number * step % 1009) for step in range(5000)).encode()
    return len(zlib.compress(text)) + hashlib.sha256(text).digest()[0]


with ThreadPoolExecutor(4) as pool:
    print(sum(pool.map(work, range(200))))
