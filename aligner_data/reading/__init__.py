"""From bytes to examples: `files` parses a source into records, and `records` says what each record means."""
