"""Chat templates: choosing one, running it safely, and learning its habits."""
