"""Sweeps: spaces, the search itself, and running it on Ray Tune."""
