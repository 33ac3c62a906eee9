"""Where latency and rate come from."""
