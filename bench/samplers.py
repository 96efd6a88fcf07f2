"""Compare the samplers at equal evaluations: `python -m bench.samplers`.

A candidate is a point, and an "agent" makes a child by a random step from its parent; one child in ten fails.
Scores carry noise. A campaign's result is the true value of the candidate with the best score.
"""

import math
from collections.abc import Callable
from random import Random
from statistics import fmean, stdev

from outerloop.core.campaign.samplers import SAMPLERS, Member, draw

Point = list[float]
DIMENSIONS, STEP, NOISE, FAILURES = 6, 0.3, 0.01, 0.1
EVALUATIONS, LANES, SEEDS = 160, 4, 200


def smooth(point: Point) -> float:
    """One hill: 0 at the start, 1 at the top."""
    return 1 - math.dist(point, [2.0] * DIMENSIONS) / (2 * math.sqrt(DIMENSIONS))


def deceptive(point: Point) -> float:
    """From the start, the steeper way leads to a hill of 0.4, and the gentler way to one of 1."""
    x, astray = point[0], math.hypot(*point[1:])
    return max(0.4 - 0.8 * abs(x + 0.5), min(1, 0.4 * x)) - 0.01 * astray


def campaign(landscape: Callable[[Point], float], sampler: str, seed: int) -> float:
    random, lanes = Random(seed), 1 if sampler == "greedy" else LANES
    points = {"root": [0.0] * DIMENSIONS}
    members = [Member("root", landscape(points["root"]))]
    for round in range(1, EVALUATIONS // lanes + 1):
        for lane, (parent, island) in enumerate(draw(sampler, members, lanes, round, seed)):
            id = f"{round}.{lane}"
            points[id] = [x + random.gauss(0, STEP) for x in points[parent]]
            score = landscape(points[id]) + random.gauss(0, NOISE)
            members.append(Member(id, None if random.random() < FAILURES else score, parent, round, island))
    return landscape(points[max(members, key=lambda it: -math.inf if it.fitness is None else it.fitness).id])


def main() -> None:
    print("| Sampler | Smooth | Deceptive |\n|---|---|---|")
    for sampler in SAMPLERS:
        cells = []
        for landscape in (smooth, deceptive):
            results = [campaign(landscape, sampler, seed) for seed in range(SEEDS)]
            cells.append(f"{fmean(results):.3f} ± {1.96 * stdev(results) / math.sqrt(SEEDS):.3f}")
        print(f"| `{sampler}`{' (one lane)' * (sampler == 'greedy')} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
