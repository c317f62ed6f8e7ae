"""What a run measures between its steps, and the writing of it."""
