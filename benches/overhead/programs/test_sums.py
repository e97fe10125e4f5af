"""Twenty tests for each of $WORKERS workers, each a sum of length $SIZE."""

import os

import pytest


@pytest.mark.parametrize("start", range(20 * int(os.environ["WORKERS"])))
def test_sum(start: int) -> None:
    numbers = range(start, start + int(os.environ["SIZE"]))
    assert sum(number * number % 7 for number in numbers) > 0
