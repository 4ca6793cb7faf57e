"""Bytes to records: paths and URLs, and one reader for each format."""
