"""The one exception that is shown to people as it is, without a traceback."""


class Problem(Exception):
    """Bad input, or a refusal by the system. The message names the file, key or flag."""
