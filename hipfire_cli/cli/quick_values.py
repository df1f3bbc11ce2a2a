"""Takes a command line's plainly valid values without Typer's checks.

Those import pydantic, which is a third of a call to a resident model. Any other value still gets them.
"""

import re
from typing import Annotated, Any, get_args, get_origin

_KINDS: dict[object, type] = {form: kind for kind in (str, int, float, bool) for form in (kind, kind | None)}
_PLAIN: dict[object, re.Pattern[str]] = {
    str: re.compile(r"[^\ud800-\udfff]*"),
    int: re.compile(r"[0-9]{1,15}"),
    float: re.compile(r"[0-9]{1,15}(\.[0-9]{1,15})?"),
}


def take_plain_values(command: Any, context: Any) -> None:
    for parameter in command.get_params(context):
        _take_plain_values(parameter, command.callback.__annotations__.get(parameter.name))


def _take_plain_values(parameter: Any, annotation: object) -> None:
    declared = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    kind = _KINDS.get(declared)
    checked = parameter.process_value
    unbounded = getattr(parameter, "min", None) is None and getattr(parameter, "max", None) is None

    def process(context: Any, value: Any) -> Any:
        if value is None and not parameter.required:
            return () if parameter.multiple or parameter.nargs == -1 else None
        if value is False and parameter.is_eager:  # --help, which is not asked for
            return value
        if kind and not parameter.callback:
            if type(value) is kind and kind is not str:  # a switch, or a default
                return value
            if unbounded and isinstance(value, str) and kind in _PLAIN and _PLAIN[kind].fullmatch(value):
                return kind(value)
        return checked(context, value)

    parameter.process_value = process
