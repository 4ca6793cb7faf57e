"""Messages and tools, from the many ways to write them to one form."""
