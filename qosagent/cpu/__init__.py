"""The CPU's sensor and actuator."""
