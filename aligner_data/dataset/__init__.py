"""The opened sources, and their division into training and validation."""
