"""Images: their bytes, their pixels, and what a model's processor makes of them. Text alone never imports this."""

from importlib.util import find_spec

from aligner_data.errors import ConfigError

if find_spec("PIL") is None:
    raise ConfigError("The data holds images, which need Pillow. Install it with: pip install 'aligner-data[images]'")
