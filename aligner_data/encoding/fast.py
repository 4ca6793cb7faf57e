"""Passages to ids and masks by `fastokens`, checked against the reference."""


class FastMismatch(Exception):
    """`fastokens` and the reference disagree, so nothing that it made of this source can be trusted."""
