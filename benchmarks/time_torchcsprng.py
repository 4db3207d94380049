"""Times the real torchcsprng. It runs in its own environment, on Python 3.8 and torch 1.8.1."""

import json
import sys
import timeit

import torch
import torchcsprng

torch.set_num_threads(1)
n, generator = int(sys.argv[1]), torchcsprng.create_random_device_generator("/dev/urandom")
floats, integers = torch.zeros(n), torch.zeros(n, dtype=torch.int64)
draws = {
    "random_": lambda: integers.random_(generator=generator),
    "uniform_": lambda: floats.uniform_(generator=generator),
    "normal_": lambda: floats.normal_(generator=generator),
    "randperm": lambda: torch.randperm(n, generator=generator),
}
print(json.dumps({op: min(timeit.repeat(draw, number=1, repeat=3)) for op, draw in draws.items()}))
