"""Each module is one benchmark: `sudo scripts/benchmark NAME`."""
