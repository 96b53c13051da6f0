"""Failures that an operator can act on. Commands print them and exit with their code."""


class DraError(Exception):
    """The message names the cause and the next step."""

    exit_code = 1


class NotRunningError(DraError):
    exit_code = 3


class NoPermissionError(DraError):
    exit_code = 77


class InputError(DraError):
    """A bad policy or input file."""

    exit_code = 78


class PolicyKeyError(InputError):
    """A mistake at one key of the policy. `config.load.locating` adds its file and line."""

    def __init__(self, key: tuple[str | int, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, key))}: {problem}")
        self.key = key
        self.problem = problem
