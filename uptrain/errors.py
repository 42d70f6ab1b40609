"""Errors meant for users."""


class UserError(Exception):
    """A problem that the user can put right. The message gives the cause and the fix, on one line."""


class TextUnavailable(UserError):
    """A run's next tokens can't be had for now. Every process is told so together, so they can still save."""


class Terminated(Exception):
    """SIGTERM arrived, and the work so far has been saved."""


def one_line(error: BaseException) -> str:
    """A library's message, fit to quote in a `UserError`."""
    return " ".join(str(error).split())[:400] or type(error).__name__
