"""Cgroups, programs and agents that clean up after themselves. Shared by the tests, the benchmarks and the demo."""
