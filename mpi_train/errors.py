"""Errors that reach the user as one message, each with its exit status."""

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75


class RunError(Exception):
    """The job cannot go on. The message says why and what to do."""

    exit_status = EXIT_FAILED


class InputError(RunError):
    """The user's data, model or settings cannot be used as they are."""

    exit_status = EXIT_BAD_INPUT


class TooLarge(RunError):
    """One structure alone does not fit a device's memory."""


class Diverged(RunError):
    """The weights no longer give finite numbers."""


class StoppedEarly(RunError):
    """The job was asked to stop, and the same command continues it."""

    exit_status = EXIT_STOPPED

    @classmethod
    def by(cls, reason: str, note: str = "") -> "StoppedEarly":
        """`reason` is a signal's name or "--max_time". `note` follows as further sentences."""
        return cls(f"Stopped by {reason}. {note}".rstrip())
