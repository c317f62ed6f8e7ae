"""The built-in tasks. Like a user's, they know nothing of the engine."""
