"""The node: the agent that keeps SLAs on one host, and its command line. No Python API is offered."""

__version__ = "0.1.0"
