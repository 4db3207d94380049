"""`falkor info`."""

import json
import os
import platform

import click
import torch

from falkor_torch import __version__, _native, ops
from falkor_torch.errors import BuildError


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")
def info(as_json: bool) -> None:
    """Show which kernels run here, and why."""
    backend, usable = ops.aes_backends()
    if os.environ.get("FALKOR_AES_BACKEND"):
        reason = "FALKOR_AES_BACKEND asks for it"
    elif len(usable) == 1:
        reason = "this CPU has no AES instructions"
    else:
        reason = "the fastest that this CPU can run"
    facts = {
        "version": __version__,
        "torch": str(torch.__version__),
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "backend": backend,
        "reason": reason,
        "usable_backends": ", ".join(usable),
        "cpu_library": _describe_library(_native.CPU),
        "cuda": _describe_cuda(),
    }
    if as_json:
        click.echo(json.dumps(facts))
        return
    for name, fact in facts.items():
        click.echo(f"{name.replace('_', ' '):<17}{fact}")


def _describe_library(recipe: _native.Recipe) -> str:
    path = _native.locate(recipe)
    when = "ahead of time" if path.parent == _native.PREBUILT_FOLDER else "at first use"
    return f"{path} (built {when})"


def _describe_cuda() -> str:
    if torch.version.cuda is None:
        return "not used: this torch was built without CUDA"
    if not torch.cuda.is_available():
        return "not used: torch sees no GPU"
    cards = ", ".join(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count()))
    if _native.locate(_native.CUDA).exists():
        return f"{cards}: {_describe_library(_native.CUDA)}"
    try:
        return f"{cards}: will be built at first use with {_native.find_cuda_home()}"
    except BuildError as error:
        return f"{cards}: {error}"
