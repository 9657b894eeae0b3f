"""A conversation: its cache, its file, and reading a reply."""
