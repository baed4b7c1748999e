"""Sampling on Ray."""
