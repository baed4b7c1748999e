"""The training loop, evaluation, results and checkpoints."""
