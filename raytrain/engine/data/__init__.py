"""From a task's datasets to each step's micro-batches, on the device."""
