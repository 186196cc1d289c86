"""The route, adapter and header value that a request is counted under.

These are text from outside, so each is bounded in length and in number. An API server posts the
route and the value, and the engine's process puts them into the request's row.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from vllm_probe.agent.metrics.catalogue import MAX_ADAPTERS, MAX_ROUTES, MAX_VALUES
from vllm_probe.agent.peers import Member
from vllm_probe.agent.segment import MAX_NAME_BYTES, Posts, Segment
from vllm_probe.formats.request import RequestRow
from vllm_probe.redact.redactor import redact_secrets

OTHER = "(other)"
# A secret is looked for in so much of a text, as cutting it first could hide one.
_READ = 1024
# Names that wait for their request to reach the engine. With several engines, most never do.
_MAX_WAITING = 8192


class Names:
    """The first so many different texts keep their names, and all later ones share one."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._known: dict[str, str] = {OTHER: OTHER}

    def of(self, text: str) -> str:
        text = text[:_READ]
        if text and text not in self._known and len(self._known) <= self._most:
            name = "".join(c if c.isprintable() else "?" for c in redact_secrets(text))
            if len(name.encode()) > MAX_NAME_BYTES:
                name = name.encode()[: MAX_NAME_BYTES - 3].decode(errors="ignore") + "..."
            self._known[text] = name
        return text and self._known.get(text, OTHER)


class GroupPoster:
    """For an API server's event loop. `header` is in lower case, as a server gives the names."""

    def __init__(self, posts: Posts, header: str | None) -> None:
        self._posts = posts
        self._header = header and header.encode()
        self._routes, self._values = Names(MAX_ROUTES), Names(MAX_VALUES)

    def post(self, arrival_s: float, path: str, headers: Iterable[tuple[bytes, bytes]]) -> None:
        given = (value for name, value in headers if name == self._header) if self._header else ()
        value = next(iter(given), b"").decode(errors="replace")
        self._posts.post(arrival_s, self._routes.of(path).encode(), self._values.of(value).encode())


class PostedGroups:
    """For the agent's thread in an engine's process. Each API server has its own first names."""

    def __init__(self, members: Callable[[], list[Member]]) -> None:
        self._members = members
        self._read: dict[Segment, int] = {}
        self._waiting: OrderedDict[float, list[bytes]] = OrderedDict()
        self._names = Names(MAX_ROUTES), Names(MAX_VALUES)
        self._adapters = Names(MAX_ADAPTERS)

    def read(self) -> None:
        for segment in (member.segment for member in self._members()):
            self._read[segment], posted = segment.names.after(self._read.get(segment, 0))
            self._waiting.update((arrival_s, names) for arrival_s, *names in posted)
        while len(self._waiting) > _MAX_WAITING:
            self._waiting.popitem(last=False)

    def fill_in(self, row: RequestRow, arrival_s: float) -> None:
        row.adapter = row.adapter and self._adapters.of(row.adapter)
        if not row.is_sibling and (posted := self._waiting.pop(arrival_s, None)):
            row.route, row.group = (
                names.of(text.rstrip(b"\0").decode(errors="replace")) or None
                for names, text in zip(self._names, posted, strict=True)
            )
