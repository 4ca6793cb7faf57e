"""Files to records, and records to examples. Nothing here knows a tokenizer."""
