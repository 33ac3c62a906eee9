"""Lending this node's devices to programs elsewhere, and borrowing one. `remote/` holds the C of both ends."""
