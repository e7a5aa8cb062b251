"""The one exception of our own. Bad input raises `ValueError` or `TypeError`."""


class BackendUnavailableError(RuntimeError):
    """The back end that was asked for cannot run here. The message gives the cause and the install command."""
