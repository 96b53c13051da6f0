"""Scalars as operators write them. Every parser raises ValueError with the fix."""

import math
import re
from dataclasses import dataclass
from typing import ClassVar, Self

from dra_daemon.config.wording import quoted, suggest
from dra_daemon.units import format_cpu_list, parse_cpu_list

MINUTES_PER_DAY = 24 * 60
_MAX_CPU_ID = 8191
# Far beyond any host, yet sums and products of such values stay finite.
_LARGEST = 1e18

_DIGITS = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
NUMBER_PATTERN = rf"[-+]?{_DIGITS}(?:[eE][-+]?[0-9]+)?"
_SIZE_PATTERN = rf"({_DIGITS})\s*(?:([kKmMgGtTpP])[iI]?[bB]?|[bB])"
_PERCENT_PATTERN = rf"{_DIGITS}\s*%"
_DURATION_PART = rf"({_DIGITS})\s*([a-zA-Z]+)\s*"
_UNLIMITED = ("infinity", "unlimited")
_SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in (
        ("w week weeks", 7 * 86400),
        ("d day days", 86400),
        ("h hr hrs hour hours", 3600),
        ("m min mins minute minutes", 60),
        ("s sec secs second seconds", 1),
        ("ms msec", 1e-3),
        ("us usec", 1e-6),
    )
    for name in names.split()
}
_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def parse_number(text: str) -> float:
    """Always decimal: `010` is ten and `1e3` a thousand, whatever YAML 1.1 makes of them."""
    if not re.fullmatch(NUMBER_PATTERN, text[:100]) or len(text) > 100:
        raise ValueError(f"{quoted(text)} is not a number. Write digits, such as 10 or 0.5.")
    return _bounded(float(text), text)


def parse_size(text: str) -> int:
    """As in systemd, every suffix is a power of 1024."""
    text = _unsigned(text)
    if match := re.fullmatch(_SIZE_PATTERN, text):
        power = "bkmgtp".index((match[2] or "b").lower())
        return round(_bounded(float(match[1]) * 1024**power, text))
    if not re.fullmatch(_DIGITS, text):
        raise ValueError(f"{quoted(text)} is not a size. Write one such as 512MiB or 1.5GiB.")
    if float(text):
        raise ValueError(f"{quoted(text)} has no unit. Write {text}MiB, {text}GiB or {text}B.")
    return 0


def parse_duration(text: str) -> float:
    """Seconds. As in systemd, parts add up (`1h 30m`) and a bare number is seconds."""
    text = _unsigned(text)
    if re.fullmatch(NUMBER_PATTERN, text):
        return parse_number(text)
    parts = re.findall(_DURATION_PART, text.lower())
    if (
        not parts
        or re.sub(_DURATION_PART, "", text)
        or {u for _, u in parts} - {*_SECONDS_PER_UNIT}
    ):
        raise ValueError(f"{quoted(text)} is not a duration. Write one such as 500ms, 30m or 7d.")
    seconds = sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in parts)
    return round(_bounded(seconds, text), 9)


def _unsigned(text: str) -> str:
    text = text.strip()
    if len(text) > 100:
        raise ValueError(f"{quoted(text)} is too long. Write one number and its unit.")
    if text.startswith("-"):
        raise ValueError(f"{quoted(text)} is negative. Remove the minus sign.")
    return text


def _bounded(value: float, text: str) -> float:
    if abs(value) > _LARGEST:
        raise ValueError(f"{quoted(text)} is too large. Write a smaller value.")
    return value


class Written:
    """A value with its own spelling in the policy file."""

    __slots__ = ()
    pattern: ClassVar[str]
    """What editors accept, through the JSON Schema."""

    @classmethod
    def parse(cls, text: str) -> Self:
        raise NotImplementedError

    def written(self) -> str | float:
        """What `parse` reads back as this very value."""
        raise NotImplementedError


class Bytes(Written, int):
    """Written as `2GiB`."""

    pattern = f"{_SIZE_PATTERN}|0"

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(parse_size(text))

    def written(self) -> str:
        power = max(power for power in range(5) if self % 1024**power == 0) if self else 0
        return f"{self // 1024**power}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


class Seconds(Written, float):
    """Written as `500ms`."""

    pattern = f"({_DURATION_PART})+|{NUMBER_PATTERN}"

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(parse_duration(text))

    def written(self) -> str:
        for unit in ("d", "h", "m", "s", "ms"):
            count = round(self / _SECONDS_PER_UNIT[unit])
            if count and math.isclose(count * _SECONDS_PER_UNIT[unit], self, rel_tol=1e-12):
                return f"{count}{unit}"
        return f"{self:.9f}".rstrip("0").rstrip(".") + "s"


class CpuIds(Written, frozenset[int]):
    """Written as `0-3,8`."""

    pattern = r"[-0-9,\s]*"

    @classmethod
    def parse(cls, text: str) -> Self:
        spans = set(re.sub(r" ?- ?", "-", " ".join(text.replace(",", " ").split())).split())
        for span in spans:
            match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", span)
            if not match or not int(match[1]) <= int(match[2] or match[1]) <= _MAX_CPU_ID:
                raise ValueError(
                    f"{quoted(span)} is not a CPU or a rising range of CPUs up to {_MAX_CPU_ID}. "
                    "Write a list such as '0-3,8'."
                )
        if sum("-" in span for span in spans) > 1024:
            raise ValueError("has more than 1,024 ranges. Join those that overlap.")
        return cls(parse_cpu_list(" ".join(spans)))

    def written(self) -> str:
        return format_cpu_list(self)


class Days(Written, frozenset[int]):
    """Written as `mon-fri` or `sat,sun`. Monday is 0."""

    pattern = r"[-.,a-zA-Z\s]+"

    @classmethod
    def parse(cls, text: str) -> Self:
        days: set[int] = set()
        words = " ".join(text.lower().replace(",", " ").split())
        for span in re.sub(r" ?(-|\.\.) ?", "-", words).split() or [""]:
            first_name, dash, last_name = span.partition("-")
            first, last = cls._number(first_name), cls._number(last_name if dash else first_name)
            days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
        return cls(days)

    @staticmethod
    def _number(name: str) -> int:
        for number, day in enumerate(_DAY_NAMES):
            if len(name) >= 3 and day.startswith(name):
                return number
        fix = suggest(name, (day[:3] for day in _DAY_NAMES))
        raise ValueError(f"{quoted(name)} is not a day of the week. {fix}")

    def written(self) -> str:
        return ",".join(_DAY_NAMES[day][:3] for day in sorted(self))


class TimeOfDay(Written, int):
    """Minutes since midnight, written as `08:30`."""

    pattern = r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::00)?|(24):(00)"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(cls.pattern, text):
            raise ValueError(
                f"{quoted(text)} is not a time of day. Use the 24-hour clock: 08:30, 22:00."
            )
        hours, minutes = text.split(":")[:2]
        return cls(int(hours) * 60 + int(minutes))

    def written(self) -> str:
        return f"{self // 60:02}:{self % 60:02}"


@dataclass(frozen=True, slots=True)
class Amount(Written):
    """A quantity, or a percentage of what the host has."""

    value: float
    is_percent: bool = False

    def of(self, host_total: int) -> float:
        return self.value * host_total / 100 if self.is_percent else self.value

    @classmethod
    def parse(cls, text: str) -> Self:
        text = _unsigned(text)
        if text.lower() in _UNLIMITED:
            return cls(100, is_percent=True)
        if not text.endswith("%"):
            return cls(cls._parse_quantity(text))
        percent = parse_number(text[:-1].strip())
        if percent > 100:
            raise ValueError(
                f"{quoted(text)} is more than the whole host. "
                "A percentage is a share of the host: write 100% or less."
            )
        return cls(percent, is_percent=True)

    @staticmethod
    def _parse_quantity(text: str) -> int:
        raise NotImplementedError

    def written(self) -> str | float:
        return f"{self.value:.15g}%" if self.is_percent else self.value


class CpuAmount(Amount):
    """Logical CPUs."""

    pattern = "|".join((r"[0-9]+", _PERCENT_PATTERN, *_UNLIMITED))

    @staticmethod
    def _parse_quantity(text: str) -> int:
        if re.fullmatch(NUMBER_PATTERN, text) and not (cpus := parse_number(text)).is_integer():
            raise ValueError(
                f"{quoted(text)} is not a whole number of CPUs. Write {math.ceil(cpus)}; to cap "
                f"the time used at {cpus:g} CPUs, also set CPUQuota={cpus:.0%} on the unit."
            )
        if not re.fullmatch(NUMBER_PATTERN, text):
            raise ValueError(
                f"{quoted(text)} is not a number of CPUs. "
                "Write a whole number, such as 4, or a share of the host, such as 25%."
            )
        return int(float(text))


class MemoryAmount(Amount):
    """Bytes."""

    pattern = "|".join((Bytes.pattern, _PERCENT_PATTERN, *_UNLIMITED))
    _parse_quantity = staticmethod(parse_size)

    def written(self) -> str | float:
        return super().written() if self.is_percent else Bytes(self.value).written()
