"""Errors meant for users."""


class UserError(Exception):
    """A problem that the user can put right. The message gives the cause and the fix, on one line."""


class Terminated(Exception):
    """SIGTERM arrived, and the work so far has been saved."""


def one_line(error: BaseException) -> str:
    """A library's message, fit to quote in a `UserError`."""
    return " ".join(str(error).split())[:400] or type(error).__name__
