"""One worker's process: its peers, its generators, its signals and its errors."""
