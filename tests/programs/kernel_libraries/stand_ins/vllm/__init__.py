"""The least that looks like vLLM to the hooks: the names of a few classes, methods and parameters."""

__version__ = "0.0"
