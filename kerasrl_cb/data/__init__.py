"""Batches, trajectory views, replay and recorded data."""
