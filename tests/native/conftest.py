import functools
import platform
from pathlib import Path

import pytest

from tests.native import driver as drivers

# The build, and then a back end with the CPU feature that it needs, or a card's shared memory.
CPU_TARGETS = {
    "portable": (drivers.build_cpu, "portable", None),
    "aesni": (drivers.build_cpu, "aesni", "ssse3"),
    "vaes256": (drivers.build_cpu, "vaes256", "vaes"),
    "vaes512-emulated": (drivers.build_cpu, "vaes512", "avx2"),
    "arm-portable": (drivers.build_arm, "portable", None),
    "arm-armv8": (drivers.build_arm, "armv8", None),
}
CUDA_TARGETS = {
    "cuda-two-tables": (drivers.build_cuda, 227 * 1024),
    "cuda-one-table": (drivers.build_cuda, 64 * 1024),
    "cuda-races": (drivers.build_cuda_for_races, 99 * 1024),
}


def grouped_by_build(targets):
    """Keep each build on one worker."""
    return [
        pytest.param(name, marks=pytest.mark.xdist_group(build.__name__))
        for name, (build, *_) in targets.items()
    ]


@pytest.fixture(scope="session")
def start_driver(tmp_path_factory):
    built = functools.cache(lambda build: build(tmp_path_factory.mktemp(build.__name__)))

    def start(target):
        if target in CUDA_TARGETS:
            build, shared_bytes = CUDA_TARGETS[target]
            driver = drivers.Driver(built(build))
            driver.call("card", 2, shared_bytes)
            return driver
        build, backend, feature = CPU_TARGETS[target]
        if feature and feature not in Path("/proc/cpuinfo").read_text().split():
            pytest.skip(f"this {platform.machine()} CPU has no {feature}")
        driver = drivers.Driver(built(build), FALKOR_AES_BACKEND=backend)
        assert driver.call("backend", returns=["S1"])[0].tobytes() == backend.encode()
        return driver

    return start


def driver_fixture(targets):
    @pytest.fixture(params=grouped_by_build(targets))
    def fixture(request, start_driver):
        driver = start_driver(request.param)
        yield driver
        driver.close()

    return fixture


kernels = driver_fixture(CPU_TARGETS | CUDA_TARGETS)
cuda_kernels = driver_fixture(CUDA_TARGETS)
