"""The benchmarks of the Falkor paper, run again: its Figures 6, 7 and 11."""
