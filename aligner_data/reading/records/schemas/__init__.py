"""The shapes that a record can have, and how each becomes an example."""
