"""Plumbing that knows nothing about reinforcement learning."""
