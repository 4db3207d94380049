"""`python -m falkor_torch`."""

from falkor_torch.cli import main

main(prog_name="falkor")
