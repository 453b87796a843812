import time

import dask
import pytest

from nucleospot._tiling.threads import map_threads


def test_results_come_in_order_and_few_are_computed_ahead():
    begun = []

    def square(number):
        begun.append(number)
        time.sleep(0.01 * (number % 3 == 0))
        return number**2

    with dask.config.set(num_workers=3):
        for number, result in enumerate(map_threads(square, range(20))):
            assert result == number**2
            assert max(begun) <= number + 3
    assert sorted(begun) == list(range(20))


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_threads(lambda number: 1 / number, range(-3, 30)))
