"""The second step of reading: from fields in the usual form to the sequences that a task needs."""
