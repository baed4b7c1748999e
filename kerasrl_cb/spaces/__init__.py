"""What each Gymnasium space means: leaves, shapes, bounds and JSON form."""
