"""Reference training loops, written on the public names as a user's would be."""
