"""The one error that bad input raises."""


class MelencError(ValueError):
    """An input, model or argument cannot be used. The message is one line that names the cause."""
