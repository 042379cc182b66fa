"""Errors that a user can act on. Commands print them as one line."""


class StepwireError(Exception):
    """The message names the cause and the way out."""

    exit_code = 1


class UsageError(StepwireError, ValueError):
    """An option or input that cannot be used."""


class UnknownOption(UsageError):
    """An option that does not exist."""

    exit_code = 255


class NotFound(StepwireError, LookupError):
    """No such job, step or node."""


class Unreachable(StepwireError):
    """The fabric did not answer before the deadline."""


class VersionError(StepwireError):
    """A peer or a stored file of a version that this release cannot read."""


class Malformed(StepwireError):
    """Bytes that are not the message or file they should be."""


class LeftToSlurm(StepwireError):
    """The real command has done the work and said all that there is to say."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(f"the real command has ended with {exit_code}, and there is no job to follow here")
        self.exit_code = exit_code
