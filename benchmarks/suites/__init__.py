"""Each module here is a suite: its `run(quick)` yields rows."""
