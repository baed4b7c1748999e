"""Input layers, normalisers, default networks and action distributions."""
