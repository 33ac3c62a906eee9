"""What outlives the agent's process: stored workloads and the journal of original values."""
