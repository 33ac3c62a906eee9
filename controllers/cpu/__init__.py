"""How many cores each workload needs, and the weights and quotas that give it those."""
