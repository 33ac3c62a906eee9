"""The link to the master, and the work that it assigns."""
