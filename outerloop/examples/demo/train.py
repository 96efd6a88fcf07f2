"""Train the network to tell a disc from its surroundings, and print the loss on held-out points."""

import json
import math
import os
import random
from pathlib import Path

from model import Network

POINTS = 500
EPOCHS = 16
HELD_OUT = 2000


def sample(count, rng):
    """Points of a square, labelled by a circle. They are measured with noise, so the loss cannot reach 0."""
    for _ in range(count):
        x, y = rng.uniform(-2, 2), rng.uniform(-2, 2)
        yield x + rng.gauss(0, 0.1), y + rng.gauss(0, 0.1), int(math.hypot(x, y) < 1.6)


def evaluate(params, seed):
    rng = random.Random(seed)
    training, held_out = list(sample(POINTS, rng)), list(sample(HELD_OUT, rng))
    network = Network(params, rng)
    for _ in range(EPOCHS):
        for point in rng.sample(training, POINTS):
            network.learn(*point)
    # The probability that the network gives to each point's true label.
    beliefs = [1 - abs(label - network.predict(x, y)) for x, y, label in held_out]
    return {
        "val_loss": -sum(math.log(max(belief, 1e-12)) for belief in beliefs) / HELD_OUT,
        "accuracy": sum(belief > 0.5 for belief in beliefs) / HELD_OUT,
    }


if __name__ == "__main__":
    params = json.loads(Path("params.json").read_text(encoding="utf-8"))
    print(json.dumps(evaluate(params, int(os.environ.get("TRAIN_SEED", "0")))))
