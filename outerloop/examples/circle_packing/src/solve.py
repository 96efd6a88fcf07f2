"""Write a packing to out/packing.json: a 5 by 5 grid, and one small circle in a gap."""

import json
import math
from pathlib import Path

# The scorer is exact, so circles that touch on paper may overlap once rounded to floats.
MARGIN = 1e-12


def solve():
    grid = [(0.1 + 0.2 * column, 0.1 + 0.2 * row, 0.1) for row in range(5) for column in range(5)]
    return [*grid, (0.2, 0.2, 0.1 * (math.sqrt(2) - 1))]


if __name__ == "__main__":
    circles = [[x, y, radius - MARGIN] for x, y, radius in solve()]
    Path("out").mkdir(exist_ok=True)
    Path("out/packing.json").write_text(json.dumps({"circles": circles}), encoding="utf-8")
