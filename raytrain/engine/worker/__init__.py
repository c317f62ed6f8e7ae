"""One worker's process: its peers, its signals and its errors."""
