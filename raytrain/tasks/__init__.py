"""The built-in tasks. They know nothing of the engine, as a user's task does not."""
