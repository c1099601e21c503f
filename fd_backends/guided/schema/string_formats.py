"""What each `format` of JSON Schema allows. Grammars and validation use the same patterns.

jsonschema passes any value whose format needs a library that is not installed, and most do. Each
pattern is for a whole string, and means the same in Python and in Rust.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import idna
import regex

_YEAR: Final = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH: Final = "(0[48]|[2468][048]|[13579][26])"  # Two digits that four divides, except 00.
_DAY: Final = (
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_DATE: Final = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK: Final = "([01][0-9]|2[0-3]):[0-5][0-9]"
_ZONE: Final = f"([Zz]|[+-]{_CLOCK})"
# xgrammar would read an optional fraction, `(\.[0-9]+)?`, as if its dot were optional too.
_TIME: Final = rf"{_CLOCK}:[0-5][0-9]({_ZONE}|\.[0-9]+{_ZONE})"
_HOURS: Final = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS: Final = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

_HEX: Final = "[0-9a-fA-F]"
_OCTET: Final = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4: Final = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL: Final = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME: Final = rf"{_LABEL}(\.{_LABEL})*"
_MAX_HOSTNAME: Final = 253
_POINTER: Final = "(/([^/~]|~[01])*)*"
_ESCAPE: Final = f"%{_HEX}{{2}}"
_INTERNATIONAL: Final = "\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U000efffd"
_INTEGER_BITS: Final = {"int32": 32, "int64": 64}


def _ipv6() -> str:
    """Follow RFC 3986, which has one alternative for each number of groups after the `::`."""
    group = f"{_HEX}{{1,4}}"
    last_two = f"({group}:{group}|{_IPV4})"
    endings = [*(f"({group}:){{{count}}}{last_two}" for count in range(5, -1, -1)), group, ""]
    starts = ["", *(f"(({group}:){{0,{count}}}{group})?" for count in range(7))]
    shortened = (f"{start}::{ending}" for start, ending in zip(starts, endings, strict=True))
    return f"(({group}:){{6}}{last_two}|{'|'.join(shortened)})"


def _uri(letters: str = "", *, may_be_relative: bool = False) -> str:
    """Follow RFC 3986, or with more `letters` RFC 3987."""

    def character(more: str) -> str:
        return f"([a-zA-Z0-9._~!$&'()*+,;={letters}{more}-]|{_ESCAPE})"

    literal = rf"\[({_ipv6()}|[vV]{_HEX}+\.[a-zA-Z0-9._~!$&'()*+,;=:-]+)\]"
    authority = f"//({character(':')}*@)?({literal}|{character('')}*)(:[0-9]*)?"
    path = f"(/{character(':@/')}*)?"
    scheme, segment = "[a-zA-Z][a-zA-Z0-9+.-]*:", f"{character(':@')}+{path}"
    start = f"{scheme}({authority}{path}|/?({segment})?)"
    if may_be_relative:
        start = f"(({scheme})?({authority}{path}|/({segment})?)?|{scheme}{segment}"
        start += f"|{character('@')}+{path})"
    return rf"{start}(\?{character(':@/?')}*)?(#{character(':@/?')}*)?"


def _email(letters: str = "") -> str:
    atom = f"[a-zA-Z0-9!#$%&'*+/=?^_`{{|}}~{letters}-]+"
    label = f"[a-zA-Z0-9{letters}]([a-zA-Z0-9{letters}-]*[a-zA-Z0-9{letters}])?"
    return rf"{atom}(\.{atom})*@({label}(\.{label})*|\[{_IPV4}\])"


def _uri_template() -> str:
    letter = f"([a-zA-Z0-9_]|{_ESCAPE})"
    variable = rf"{letter}(\.?{letter})*(:[1-9][0-9]{{0,3}}|\*)?"
    literal = rf"[!#$&(-;=?-Z\[\]_a-z~{_INTERNATIONAL}]|{_ESCAPE}"
    return rf"({literal}|\{{[+#./;?&]?{variable}(,{variable})*\}})*"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


# The engines' own patterns allow second 60, the year 0, and 29 February in every year.
CALENDAR: Final = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}[Tt]{_TIME}"}
PATTERNS: Final = {
    **CALENDAR,
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": _email(),
    "idn-email": _email(_INTERNATIONAL),
    **dict.fromkeys(("hostname", "host-name"), _HOSTNAME),
    **dict.fromkeys(("ipv4", "ip-address"), _IPV4),
    "ipv6": _ipv6(),
    **dict.fromkeys(("uri", "url"), _uri()),
    "uri-reference": _uri(may_be_relative=True),
    "iri": _uri(_INTERNATIONAL),
    "iri-reference": _uri(_INTERNATIONAL, may_be_relative=True),
    "uri-template": _uri_template(),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},  # pydantic's.
    **dict.fromkeys(
        ("byte", "base64"), "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
    ),
}
_PARSED: Final[dict[str, Callable[[str], object]]] = {
    "regex": regex.compile,
    "idn-hostname": idna.encode,
}
_ALLOW_ALL: Final = ("float", "double", "binary", "password", "path")


def is_string_format(name: str) -> bool:
    """Tell whether a format rules out some strings."""
    return name in PATTERNS or name in _PARSED


def is_known_format(name: str) -> bool:
    """Tell whether `fits_format` knows what a format means."""
    return is_string_format(name) or name in _INTEGER_BITS or name in _ALLOW_ALL


def fits_format(name: str, value: Any, seconds: float) -> bool:
    """Tell whether a value has a format. Raises `TimeoutError` after about `seconds`."""
    if name in _INTEGER_BITS and type(value) is int:
        return bool(-(limit := 1 << _INTEGER_BITS[name] - 1) <= value < limit)
    if not isinstance(value, str):
        return True
    if pattern := PATTERNS.get(name):
        is_too_long = pattern == _HOSTNAME and len(value) > _MAX_HOSTNAME
        return not is_too_long and regex.fullmatch(pattern, value, timeout=seconds) is not None
    try:
        _PARSED.get(name, str)(value)
    except (regex.error, UnicodeError):
        return False
    return True
