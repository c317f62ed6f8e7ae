"""The files of runs and sweeps. `docs/format.md` describes them."""
