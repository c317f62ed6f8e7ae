"""Finding a task, checking its settings, and carrying it to other processes."""
