"""Run one from the repository root, as in `python -m examples.quickstart`."""
