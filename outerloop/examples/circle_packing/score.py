"""Check out/packing.json and print its sum of radii.

Each number is read as a float and compared as an exact fraction, so there is no tolerance to exploit.
"""

import itertools
import json
import sys
from fractions import Fraction

PACKING = "out/packing.json"
CIRCLES = 26
MAX_BYTES = 100_000


def read(path):
    with open(path, "rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"the file is over {MAX_BYTES:,} bytes")
    document = json.loads(text)
    circles = document.get("circles") if isinstance(document, dict) else None
    if not isinstance(circles, list) or len(circles) != CIRCLES:
        raise ValueError(f'expected {{"circles": [[x, y, radius], ...]}} with exactly {CIRCLES} circles')
    return [exact(index, circle) for index, circle in enumerate(circles)]


def exact(index, circle):
    if not isinstance(circle, list) or len(circle) != 3:
        raise ValueError(f"circle {index} is not [x, y, radius]")
    # `type` keeps booleans out, and NaN fails every comparison.
    if not all(type(number) in (int, float) and 0 < number < 1 for number in circle):
        raise ValueError(f"circle {index} has a value that is not a number between 0 and 1")
    return tuple(map(Fraction, circle))


def score(circles):
    for index, (x, y, radius) in enumerate(circles):
        if radius > min(x, y, 1 - x, 1 - y):
            raise ValueError(f"circle {index} reaches outside the square")
    for (i, (x1, y1, r1)), (j, (x2, y2, r2)) in itertools.combinations(enumerate(circles), 2):
        if (x1 - x2) ** 2 + (y1 - y2) ** 2 < (r1 + r2) ** 2:
            raise ValueError(f"circles {i} and {j} overlap")
    return float(sum(radius for _, _, radius in circles))


if __name__ == "__main__":
    try:
        print(json.dumps({"sum_radii": score(read(PACKING))}))
    except (OSError, ValueError, RecursionError) as error:
        sys.exit(f"{PACKING} is refused: {error}")
