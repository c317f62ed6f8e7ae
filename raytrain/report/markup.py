"""HTML in which a string is text, unless `tag` made it."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrain.credentials import public
from raytrain.output.log import short

_VOID = ("img", "link", "meta")
_MOST_CHARACTERS = 20_000


class Html(str):
    """Safe to put in a page as it is."""


def tag(element: str, /, *children: Any, **attributes: Any) -> Html:
    """Children may be nested in lists, and None is left out. `class_` gives `class`."""
    opening = element + "".join(
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(public(str(value)))}"'
        for name, value in attributes.items()
        if value is not None
    )
    if element in _VOID:
        return Html(f"<{opening}>")
    return Html(f"<{opening}>{''.join(map(_content, children))}</{element}>")


def _content(child: Any) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, str):
        text = public(child[: 2 * _MOST_CHARACTERS])  # first, or the cut could hide a URI's login
        text = text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} …"
        return html.escape(text, quote=False)
    return "" if child is None else "".join(map(_content, child))


def exact(value: Any) -> str:
    """A setting as it would be typed. Equal numbers, such as 0 and 0.0, come out the same."""
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def figure(value: float | None) -> str:
    return "-" if value is None else short(value)


def weights_name(decay: float | None) -> str:
    return "live" if decay is None else f"EMA {decay}"


def page(name: str, kind: str, facts: Mapping[str, str], *sections: Any) -> str:
    """The policy allows this style sheet and embedded pictures: no script, and no request."""
    style = Path(__file__).with_name("style.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; "
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content=f"{policy}base-uri 'none'; form-action 'none'",
        ),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} · raytrain"),
        tag("link", rel="icon", href="data:,"),  # or a browser asks the server for one
        tag("style", Html(style)),
    )
    tiles = (tag("div", tag("dt", label), tag("dd", value)) for label, value in facts.items())
    header = tag("header", tag("p", kind), tag("h1", name), tag("dl", tiles))
    return "<!doctype html>\n" + tag("html", head, tag("body", header, sections), lang="en")


def section(title: str, *children: Any) -> Html | None:
    content = _content(children)
    return tag("section", tag("h2", title), Html(content)) if content else None


def grid(cards: Iterable[Html | None], kind: str = "") -> Html | None:
    shown = [card for card in cards if card]
    return tag("div", shown, class_=f"grid {kind}") if shown else None


def card(title: str, *children: Any, note: str = "") -> Html:
    return tag("figure", tag("figcaption", title), children, tag("p", note) if note else None)


def warning(text: str) -> Html:
    return tag("p", text, class_="warning")


def folded(summary: str, *children: Any) -> Html:
    return tag("details", tag("summary", summary), children)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], marked: int | None = None
) -> Html:
    head = tag("thead", tag("tr", (tag("th", text) for text in headings))) if headings else None
    body = (
        tag("tr", (tag("td", cell) for cell in row), class_="marked" if index == marked else None)
        for index, row in enumerate(rows)
    )
    return tag("div", tag("table", head, tag("tbody", body)), class_="table")


def pairs(title: str, values: Any) -> Html | None:
    """Any piece of JSON, as a card of names and values."""
    if not values:
        return None
    return card(title, tag("div", table((), _flattened(values, "")), class_="pairs"))


def _flattened(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = {str(index): item for index, item in enumerate(value)}
    if not (value and isinstance(value, Mapping)):
        yield path, exact(value)
        return
    for key, item in value.items():
        yield from _flattened(item, f"{path}.{key}" if path else key)
