"""Float64 on the same encoded inputs, in numpy and straight from the papers' formulas."""

import numpy as np


def encoded_sum(tensors, weights, bits=24):
    pairs = zip(tensors, weights, strict=True)
    return sum(np.rint(t.double().numpy() * (w * 2.0**bits)) for t, w in pairs) / 2.0**bits


class Optimizer:
    def __init__(self, release):
        self.release, self.name = release, type(release).__name__
        self.falkor = getattr(release, "variant", None) == "falkor"
        self.m, self.v = 0, 0 if self.falkor or self.name == "FedAvg" else release.tau**2

    def step(self, g):
        r = self.release
        if self.name == "FedAvg":
            return r.lr * g
        self.m = r.beta1 * self.m + (1 - r.beta1) * g
        if self.falkor:
            self.v = r.beta2 * self.v + (1 - r.beta2) * self.m**2
            return r.lr * self.m / np.sqrt(self.v + r.tau)
        if self.name == "FedAdagrad":
            self.v = self.v + g**2
        elif self.name == "FedYogi":
            self.v = self.v - (1 - r.beta2) * g**2 * np.sign(self.v - g**2)
        else:
            self.v = r.beta2 * self.v + (1 - r.beta2) * g**2
        return r.lr * self.m / (np.sqrt(self.v) + r.tau)
