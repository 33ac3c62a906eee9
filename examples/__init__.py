"""Programs to run under qosagent. They are no part of its packages."""
