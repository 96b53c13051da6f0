"""From typed values back to what an operator would write. Loading the result gives them again."""

from pathlib import Path
from typing import Any

from dra_daemon.config.section import Section
from dra_daemon.config.shapes import keys_of
from dra_daemon.config.values import Written


def to_plain(value: object, *, defaults: bool = True) -> Any:
    """Data for JSON or YAML. Without `defaults`, only the keys that differ from them."""
    if isinstance(value, Section):
        plain = {}
        for name, (field, shape) in keys_of(type(value)).items():
            item = getattr(value, field.name)
            if item != field.default or (defaults and item is not None):
                is_off = item is None and shape.is_switch
                plain[name] = False if is_off else to_plain(item, defaults=defaults)
        return plain
    if isinstance(value, Written):
        return value.written()
    if isinstance(value, dict):
        return {name: to_plain(item, defaults=defaults) for name, item in value.items()}
    if isinstance(value, tuple):
        return [to_plain(item, defaults=defaults) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, Path) else value


def to_yaml(plain: object) -> str:
    import yaml

    dumper = yaml.CSafeDumper if yaml.__with_libyaml__ else yaml.SafeDumper
    return yaml.dump(
        plain, None, dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )
