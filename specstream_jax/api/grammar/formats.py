"""The values of `format` that are enforced. Any other is an annotation."""

ENFORCED = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"

# llguidance's own dates and times allow the year 0, February 29 of any year, and second 60. Parsers refuse those.
PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9a-fA-F]{1,4}"
_IN_PATH = "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_AUTHORITY = r"([a-zA-Z0-9._~:-]+@)?[a-zA-Z0-9._~-]*(:\d+)?"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


# llguidance knows the other formats only inside JSON. A string without quotes must match all of these in full.
BARE = {
    "duration": [rf"P(\d+W|{_CLOCK}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?)"],
    "email": [rf"{_ATOM}(\.{_ATOM})*@{_LABEL}\.{_HOST}"],
    "hostname": [_HOST, ".{1,253}"],
    "ipv4": [rf"{_OCTET}(\.{_OCTET}){{3}}"],
    "ipv6": ["|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8))])],
    "uri": [
        rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//{_AUTHORITY}|/?{_IN_PATH}+)(/{_IN_PATH}*)*"
        rf"(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?"
    ],
}
