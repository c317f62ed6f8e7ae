"""Examples that are stored as Arrow tables. Nothing here needs torch."""
