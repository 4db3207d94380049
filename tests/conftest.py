import os

import numpy as np
import pytest
import torch


def pytest_configure(config):
    if config.pluginmanager.hasplugin("hypothesispytest"):
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
        settings.load_profile("seeded")
    if "PYTEST_XDIST_WORKER" in os.environ:  # workers share the cores, so none should spin
        os.environ["OMP_WAIT_POLICY"] = "passive"


@pytest.fixture(autouse=True)
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


@pytest.fixture(scope="session", autouse=True)
def folders_of_the_session(tmp_path_factory):
    """Keep tickets and revocations out of the user's own folders, in child processes too."""
    for name in ("FALKOR_RUNTIME_DIR", "XDG_STATE_HOME"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture
def reboot(tmp_path_factory, monkeypatch):
    """Give servers that are made from now on an empty runtime folder, and again at each call."""

    def reboot():
        monkeypatch.setenv("FALKOR_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))

    reboot()
    return reboot


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)
