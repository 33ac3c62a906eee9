"""Starting work."""
