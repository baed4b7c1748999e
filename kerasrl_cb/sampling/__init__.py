"""Running policies in environments. A policy is known here by protocol only."""
