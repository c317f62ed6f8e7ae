"""Finding credentials: in URIs, and in settings whose names give them away."""

import re
from typing import Any
from urllib.parse import quote, unquote

_LOGIN = re.compile(
    r"(?<![\w+.-])(?P<scheme>[A-Za-z][\w+.-]+)(?P<slashes>://?)"  # pathlib drops one slash
    r"(?P<user>[^\s/:@?]*)(?::(?P<password>[^\s@]*(?:@[^\s/@?]*)*))?@"
)
_SECRET_PARAMETERS = re.compile(
    r"([?&])(?:(?:key|sig|[\w.-]*(?:secret|token|password|signature|credentials?"
    r"|(?:access|account|api|secret)[_-]?key(?:[_-]?id)?))=[^&\s'\"]*(&?))+",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(r"secret|passw|credential|(api|access|private)_?key", re.IGNORECASE)
_SHORTEST_ACCESS_TOKEN = 20
MASK = "***"


def public(uri: str) -> str:
    """A URI, or any text with URIs in it, without logins and secret query parameters."""
    if ":/" not in uri:
        return uri
    uri = _LOGIN.sub(_without_login, uri)
    return _SECRET_PARAMETERS.sub(lambda found: found[1] if found[2] else "", uri)


def public_values(value: Any) -> Any:
    """`public` for every string in a piece of JSON."""
    if isinstance(value, dict):
        return {public_values(key): public_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [public_values(item) for item in value]
    return public(value) if isinstance(value, str) else value


def masked(value: Any, name: str = "", shortest_token: int = 0) -> Any:
    """A piece of JSON without the strings whose names say that they are secrets."""
    if isinstance(value, dict):
        return {key: masked(item, str(key), shortest_token) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, name, shortest_token) for item in value]
    if not (isinstance(value, str) and value):
        return value
    is_token = name.lower().endswith("token") and len(value) >= shortest_token
    return MASK if is_token or _SECRET_NAME.search(name) else value


def storable(settings: dict[str, Any]) -> dict[str, Any]:
    """As `masked`, but a run needs its `pad_token` and the like to build its task again."""
    return masked(settings, shortest_token=_SHORTEST_ACCESS_TOKEN)


def escaped(uri: str) -> str:
    """A URI that parses although its password was pasted in as it is, with slashes."""
    login = _LOGIN.match(uri)
    if not (login and login["password"] and _is_secret(login)):
        return uri
    start, end = login.span("password")
    return uri[:start] + quote(unquote(login["password"]), safe="") + uri[end:]


def _is_secret(login: re.Match[str]) -> bool:
    scheme = login["scheme"].lower()
    if login["password"] is None:  # over HTTP, a token often stands in the user's place
        return "http" in scheme
    # host:8020/a@b is a port and a path, but a bucket has no port.
    like_a_port = re.match(r"[a-z\d.-]+:\d{1,5}[/?]", f"{login['user']}:{login['password']}")
    return scheme.startswith(("s3", "gs", "abfs")) or not like_a_port


def _without_login(login: re.Match[str]) -> str:
    if not _is_secret(login):
        return login[0]
    is_container = login["scheme"].startswith("abfs") and login["user"]
    return login["scheme"] + login["slashes"] + (f"{login['user']}@" if is_container else "")
