"""One module per library. Each times a workload in a process of its own."""
