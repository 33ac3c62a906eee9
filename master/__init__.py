"""The master: admits workloads over REST, and places them where their SLAs can hold."""
