"""Examples and predictions that are stored as tables. Nothing here needs torch."""
