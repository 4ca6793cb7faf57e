import gc


def pytest_collection_finish():
    """Keep torch's and transformers' objects out of the full collections that Hydra's many copies set off."""
    gc.freeze()
