"""A classifier with one hidden layer, trained by SGD with momentum."""

import math


class Network:
    def __init__(self, params, rng):
        self.params = params
        hidden, scale = params["hidden"], params["init_scale"]
        # Each hidden unit: two input weights, a bias, and its weight in the output.
        self.units = [[*(rng.gauss(0, scale) for _ in range(3)), rng.gauss(0, hidden**-0.5)] for _ in range(hidden)]
        self.velocities = [[0.0] * 4 for _ in range(hidden)]

    def forward(self, x, y):
        activations = [math.tanh(wx * x + wy * y + bias) for wx, wy, bias, _ in self.units]
        logit = sum(unit[3] * active for unit, active in zip(self.units, activations, strict=True))
        return activations, (1 + math.tanh(logit / 2)) / 2

    def predict(self, x, y):
        """The probability that the point's label is 1."""
        return self.forward(x, y)[1]

    def learn(self, x, y, label):
        rate, momentum = self.params["learning_rate"], self.params["momentum"]
        activations, probability = self.forward(x, y)
        error = probability - label
        for unit, velocity, active in zip(self.units, self.velocities, activations, strict=True):
            back = error * unit[3] * (1 - active * active)
            for index, gradient in enumerate((back * x, back * y, back, error * active)):
                velocity[index] = momentum * velocity[index] - rate * gradient
                unit[index] += velocity[index]
