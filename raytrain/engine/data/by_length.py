"""Sharing out a step's examples so that little is padded and no worker waits long for another.

Only the lengths decide, never a clock, so that a continued run cuts its steps as before.
"""

import numpy as np

# What one more forward and backward pass costs, in padded positions. A small model on a CPU pays
# it in Python, and a large one in adding up gradients.
CPU_PASS_COST = 64
_FEWEST_EXAMPLES = 2  # one alone breaks BatchNorm, and code that squeezes


def cheapest_cuts(lengths: np.ndarray) -> list[int]:
    """Where to cut falling `lengths` for the least padded area and cost of passes together."""
    count = len(lengths)
    # A pass is worth a typical example at least, so that finer units do not mean more passes.
    pass_cost = max(CPU_PASS_COST, lengths.mean())
    least, begins = np.full(count + 1, np.inf), np.zeros(count + 1, np.int64)
    least[0], positions = 0, np.arange(count)
    for end in range(_FEWEST_EXAMPLES, count + 1):
        starts = slice(end - _FEWEST_EXAMPLES + 1)
        costs = least[starts] + (end - positions[starts]) * lengths[starts]
        begins[end] = costs.argmin()
        least[end] = costs[begins[end]] + pass_cost
    cuts, end = [], count
    while end := int(begins[end]):
        cuts.append(end)
    return cuts[::-1]


def deal(costs: np.ndarray, workers: int) -> np.ndarray:
    """A rank for each of these things. No rank gets more of them than if they were dealt in turn.

    In each round, the costliest goes to the rank that has least so far.
    """
    ranks, loads = np.empty(len(costs), np.int64), np.zeros(workers)
    order = np.argsort(-costs, kind="stable")
    for first in range(0, len(costs), workers):
        things = order[first : first + workers]
        ranks[things] = takers = np.argsort(loads, kind="stable")[: len(things)]
        loads[takers] += costs[things]
    return ranks
