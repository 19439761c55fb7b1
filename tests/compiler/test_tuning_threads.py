"""The threads on which a GPU's kernels are compiled."""

import ast
import gc
import time

from equi_export.compiler.inductor.tuning import threads_that_parse


class Garbage:
    """Lets other threads run while it is collected."""

    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(1e-4)


def parse_at(depth):
    if depth:
        return parse_at(depth - 1)
    Garbage()
    return len(ast.parse("x = f(a + b)\n" * 300).body)


def test_threads_parse_side_by_side_and_garbage_is_collected_again_afterwards():
    with threads_that_parse(4) as pool:
        assert list(pool.map(parse_at, range(40))) == [300] * 40
    assert gc.isenabled()
