"""`python -m tests.emulator` does not report a success that it did not see."""

import pytest

from tests.emulator import build
from tests.tools import python

pytestmark = pytest.mark.xdist_group("emulator")


def emulate(*arguments, **environment):
    return python("-m", "tests.emulator", *arguments, check=False, **environment)


@pytest.fixture
def emulate_case(tmp_path):
    build.require_tools()

    def emulate_case(body, *options):
        path = tmp_path / "test_file.py"
        path.write_text(f"import ctypes, pytest, resource, torch\ndef test_case():\n    {body}\n")
        return emulate(path, *options)

    return emulate_case


def test_a_case_that_crashes_is_named(emulate_case):
    no_core_file = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    read_on_the_host = "ctypes.string_at(torch.ones(1, device='cuda').data_ptr(), 1)"
    done = emulate_case(f"{no_core_file}; {read_on_the_host}", "--numprocesses=1")
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
    assert "test_file.py::test_case" in done.stdout
    assert "Segmentation fault" in done.stderr


def test_a_run_that_skips_every_case_fails(emulate_case):
    done = emulate_case("pytest.skip()")
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "no case ran" in done.stdout


@pytest.mark.parametrize(("ci", "status", "word"), [("true", 1, "FAILED"), ("", 0, "SKIPPED")])
def test_a_missing_tool_fails_only_in_ci(ci, status, word):
    done = emulate(CI=ci, PATH="/nowhere")
    assert done.returncode == status
    assert word in done.stderr
