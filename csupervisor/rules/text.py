"""Making names and hook output safe to put in a log, a reason or a terminal."""


def printable(value: str | bytes, limit: int = 2000) -> str:
    """Returns one line of valid UTF-8, with control characters and undecodable bytes as escapes."""
    text = value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value
    if len(text) > limit:
        text = text[:limit] + "..."
    return text if text.isprintable() else "".join(map(_escape, text))


def _escape(char: str) -> str:
    if char.isprintable():
        return char
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return " " if char == "\t" else char.encode("unicode_escape").decode()


def message(text: str) -> bytes:
    """Returns a line of our own, for a task's stderr."""
    return f"csupervisor: {printable(text)}\n".encode()


def duration(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"


def size(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} B"
