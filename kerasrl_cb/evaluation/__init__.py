"""Judging a policy from recorded data alone."""
