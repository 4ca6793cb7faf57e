"""The order of samples and steps, as pure functions of integers: no torch and no I/O."""
