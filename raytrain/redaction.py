"""Keeping the credentials in a URI out of messages and files."""

import re

# A secret key may hold a slash that its owner forgot to escape, so a URI parser would miss it.
_USER = re.compile(r"""(?<=://)[^\s"'/:@]*:(?!\d+/)[^\s"']*@""")
_PARAMETER = re.compile(
    r"""([?&][\w-]*(?:key|secret|token|password|sig|signature|credential)=)[^\s"'&\\]*""", re.I
)


def redacted(text: str) -> str:
    """The text without the user names, passwords and tokens of the URIs in it."""
    return _PARAMETER.sub(r"\1", _USER.sub("", text)) if "://" in text else text
