"""The page's building blocks. Every string from a file goes through `text`, so it stays text."""

import html
import re
from collections.abc import Callable, Iterable, Sequence

from vllm_probe.analysis.summary.section import Table
from vllm_probe.wording import counted

# These two bound the page's size, whatever the input holds.
_MAX_CHARACTERS = 900
_MAX_ROWS = 150
# A column with a longer cell than this may wrap.
_SHORT_CELL = 24
_FIGURE = re.compile(r"[-+]?[\d,.]*(?:%| ms| s)?")
_CODE = re.compile(r"`([^`]+)`|(?<![\w-])(--[a-z][\w-]*)")


def shortened(value: object, limit: int) -> str:
    string = str(value)
    return string if len(string) <= limit else string[: limit - 1] + "…"


def text(value: object, limit: int = _MAX_CHARACTERS) -> str:
    return html.escape(shortened(value, limit))


def prose(sentence: str, limit: int = _MAX_CHARACTERS) -> str:
    """`text`, with flags and what is in backticks set as code."""
    return _CODE.sub(lambda match: f"<code>{match[1] or match[2]}</code>", text(sentence, limit))


def paragraphs(*lines: str) -> str:
    return "".join(f"<p>{prose(line)}</p>" for line in lines[:_MAX_ROWS])


def heading(title: str) -> str:
    return f"<h3>{text(title)}</h3>"


def bullets(lines: Sequence[str]) -> str:
    items = "".join(f"<li>{prose(line)}</li>" for line in lines[:_MAX_ROWS])
    return f"<ul>{items}</ul>" if items else ""


def advice(*sentences: str) -> str:
    return f'<p class="advice"><b>Advice.</b> {" ".join(map(prose, sentences))}</p>'


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    """A list of names and values, without those that are empty."""
    rows = (f"<dt>{text(name)}</dt><dd>{prose(value)}</dd>" for name, value in pairs if value)
    return f"<dl>{''.join(rows)}</dl>"


def preformatted(lines: list[str]) -> str:
    return "<pre>" + "\n".join(map(text, lines[-_MAX_ROWS:])) + "</pre>" if lines else ""


def table(data: Table | None, cell_as: Callable[[str, int], str] = prose) -> str:
    """Give `text` for cells that hold names of the user's, in which a backtick is no markup."""
    if data is None or not data.rows:
        return ""
    rows = [["-" if cell is None else str(cell) for cell in row] for row in data.rows[:_MAX_ROWS]]
    columns = [
        (text(header), _alignment(cells))
        for header, cells in zip(data.headers, zip(*rows, strict=True), strict=True)
    ]
    head = "".join(f'<th class="{style}">{name}</th>' for name, style in columns)
    body = "".join(
        "<tr>"
        + "".join(
            f'<td class="{style}" data-name="{name}">{cell_as(cell, 250)}</td>'
            for (name, style), cell in zip(columns, row, strict=True)
        )
        + "</tr>"
        for row in rows
    )
    cut = len(data.rows) - len(rows)
    more = paragraphs(f"And {counted(cut, 'more row')}.") if cut else ""
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{more}"


def _alignment(cells: Sequence[str]) -> str:
    if all(map(_FIGURE.fullmatch, cells)):
        return "figure"
    return "short" if max(map(len, cells)) <= _SHORT_CELL else "long"


def folded(title: str, body: str) -> str:
    return f"<details><summary>{text(title)}</summary>{body}</details>" if body else ""


def section(name: str, title: str, *parts: str, style: str = "") -> str:
    """`style` is a class of page.css. A section with nothing in it is left out."""
    body = "".join(parts)
    return body and f'<section id="{name}" class="{style}"><h2>{text(title)}</h2>{body}</section>'
