import numpy as np
import pytest
import torch

import falkor_torch as ft
from falkor_torch.encoding import Layout
from tests.inputs import DAMAGES

GOOD = {"fc.weight": torch.zeros(2, 3), "fc.bias": torch.zeros(2)}


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        ({"fc.weight": GOOD["fc.weight"]}, "missing 'fc.bias'"),
        ({**GOOD, "extra": torch.zeros(1)}, "unexpected 'extra'"),
        (
            {f"module.{k}": v for k, v in GOOD.items()},
            r"'module.fc.weight'.*model.module.state_dict",
        ),
        ({f"_orig_mod.{k}": v for k, v in GOOD.items()}, "model._orig_mod.state_dict"),
        ({**GOOD, **dict.fromkeys(range(100))}, "and 95 more"),
        ({**GOOD, "fc.bias": torch.zeros(2).double()}, "'fc.bias' has dtype torch.float64"),
        ({**GOOD, "fc.weight": torch.zeros(3, 2)}, r"'fc.weight' has shape \[3, 2\]"),
        ({**GOOD, "fc.bias": torch.zeros(2, device="meta")}, "'fc.bias' is on the device 'meta'"),
        ({**GOOD, "fc.bias": np.zeros(2, np.float32)}, "'fc.bias' is of type ndarray"),
        ({**GOOD, "fc.bias": None}, "'fc.bias' is of type NoneType"),
        ({**GOOD, "fc.bias": torch.zeros(2).to_sparse()}, "'fc.bias' is sparse"),
        (torch.nn.Linear(3, 2), r"model.state_dict\(\), not Linear"),
    ],
)
def test_an_update_that_does_not_fit_is_named(update, cause):
    with pytest.raises(ft.EncodingError, match=cause):
        Layout.of(GOOD).arrange(update)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ({}, "from 1 to"),
        ({3: torch.zeros(1)}, "key 3 is not a string"),
        ({"w\udc80": torch.zeros(1)}, r"'w\\udc80' is not valid Unicode"),
        ({"_extra_state": {"epoch": 3}}, "'_extra_state' is of type dict"),
        (torch.nn.LazyLinear(3).state_dict(), "lazy"),
        ({"q": torch.empty(2, dtype=torch.bits8)}, "cannot be averaged"),
        ({"huge": torch.empty(2**41, device="meta")}, r"up to 2\^40"),
    ],
)
def test_a_template_that_cannot_be_averaged_is_named(template, cause):
    with pytest.raises(ft.EncodingError, match=cause):
        Layout.of(template)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "make", [lambda: torch.zeros(2), lambda: torch.zeros(5)[3:], lambda: torch.zeros(3)[::2]]
)
def test_a_freed_tensor_is_named(make, damage):
    with pytest.raises(ft.EncodingError, match=r"'fc\.bias' has been freed"):
        Layout.of(GOOD).arrange({**GOOD, "fc.bias": damage(make())})
