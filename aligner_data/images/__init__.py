"""Images: their bytes, their pixels, and what a model's processor makes of them. Text alone never imports this."""

from aligner_data.errors import ConfigError

try:
    import PIL.Image  # noqa: F401
except ImportError as error:
    raise ConfigError("Images need Pillow. Install it with: pip install 'aligner-data[images]'") from error
