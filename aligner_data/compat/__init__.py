"""What only stored runs need. Nothing here writes an old format."""
