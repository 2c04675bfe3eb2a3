"""The exceptions that a user can cause."""


class Error(Exception):
    """The base of every failure that a model, an input or an option can cause."""


class ModelError(Error):
    """The model is unreadable, damaged or inconsistent."""


class UnsupportedError(Error):
    """The model is valid, but needs something that Ulna or the chosen backends lack."""


class InputError(Error):
    """An input's name, type, shape or value is not one that the model takes."""
