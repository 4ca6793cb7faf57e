"""For a data set or a loader of your own: the four Megatron samplers, `build_dataloader` and `distribute`."""
