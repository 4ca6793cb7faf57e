"""Examples to tokens and a loss mask. Nothing here knows a file."""
