"""Options with a unit, written as in the policy file."""

import click


class _Duration(click.ParamType):  # type: ignore[type-arg]
    name = "duration"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        from dra_daemon.config.values import parse_duration

        try:
            seconds = parse_duration(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if not 0 < seconds <= 1e9:
            self.fail("it must be more than 0, and less than 30 years", param, ctx)
        return float(seconds)


class _Size(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from dra_daemon.config.values import parse_size

        try:
            size_bytes = parse_size(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if not 0 < size_bytes <= 2**62:
            self.fail("it must be more than 0, and fit a host", param, ctx)
        return int(size_bytes)


DURATION = _Duration()
SIZE = _Size()
