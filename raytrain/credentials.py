"""Finding credentials: those in URIs are neither shown nor stored, and no others are shared."""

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
_SECRET_NAME = re.compile(
    r"secret|passw|credential|token$|(api|access|private)_?key", re.IGNORECASE
)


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


def masked(value: Any, name: str = "") -> Any:
    """A piece of JSON without the strings whose names say that they are secrets."""
    if isinstance(value, dict):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, name) for item in value]
    return "***" if isinstance(value, str) and _SECRET_NAME.search(name) else value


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
