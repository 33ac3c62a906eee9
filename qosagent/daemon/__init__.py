"""The qosagent program: its configuration, its tick, its API and its metrics."""
