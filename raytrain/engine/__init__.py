"""Training itself. It uses torch and knows nothing of Ray."""
