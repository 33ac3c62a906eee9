"""Quantities, documents and messages. No I/O."""
