"""Finds a row's images, and their places in its texts."""

IMAGE = "\U0010feff"  # a private-use character, which stands in an example's text where an image is
