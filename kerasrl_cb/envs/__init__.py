"""Every kind of environment behind a batched interface."""
