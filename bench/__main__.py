"""`make bench`: every figure in docs/figures.md. Name parts to run only those: `python -m bench wake`."""

import sys

from bench import report, scale, tick, wake

PARTS = {"tick": tick.measure, "wake": wake.measure, "scale": scale.measure, "report": report.measure}

for name in sys.argv[1:] or PARTS:
    print("| Work | Measured |\n|---|---|")
    for work, figure in PARTS[name]().items():
        print(f"| {work} | {figure} |", flush=True)
    print()
