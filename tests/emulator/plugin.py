"""The pytest plugin of a run on the emulator."""

import ctypes

import pytest
import torch

from tests.emulator import aten, build


@pytest.hookimpl(tryfirst=True)  # before xdist starts its workers, which then find the cache full
def pytest_sessionstart():
    if not torch.cuda.is_available():
        pytest.exit("torch does not see the emulated GPUs", pytest.ExitCode.INTERNAL_ERROR)
    for library in build.kernels():
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)  # where the runtime looks for kernels
    aten.replace_cuda_kernels()


def pytest_report_header():
    return "GPUs: emulated on the CPU"


def pytest_sessionfinish(session, exitstatus):
    """Fail a run that skipped every case, as pytest would call that a success."""
    config = session.config
    if exitstatus != pytest.ExitCode.OK or config.option.collectonly:
        return
    is_worker = hasattr(config, "workerinput")
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if not is_worker and not reporter.stats.get("passed"):
        reporter.write_line("\nFAILED: no case ran on the emulator", red=True)
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
