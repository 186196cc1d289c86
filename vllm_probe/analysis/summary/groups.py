"""Who uses the server: the steps' time by route, by adapter and by one header's value."""

from msgspec import Struct, structs

from vllm_probe.analysis.read.reader import Reader
from vllm_probe.analysis.summary.section import Section, Table
from vllm_probe.causes.finding import Finding
from vllm_probe.formats.totals import Usage
from vllm_probe.wording import listed, percent, whole

# Each kind of group, and the name of the requests that are in none of its groups.
_WITHOUT = {"header": "(none)", "adapter": "(base model)", "route": "(unknown)"}
_NAMED = 3


class Used(Struct):
    requests: int
    engine_s: float
    input_tokens: int
    output_tokens: int
    # Engine-seconds for a million tokens. None where there were no tokens.
    input_s_per_million: float | None
    output_s_per_million: float | None

    @classmethod
    def of(cls, usage: Usage) -> "Used":
        sides = (usage.input_us, usage.input_tokens), (usage.output_us, usage.output_tokens)
        return cls(
            usage.requests,
            round((usage.input_us + usage.output_us) / 1e6, 6),
            usage.input_tokens,
            usage.output_tokens,
            *(round(us / tokens, 3) if tokens > 0 else None for us, tokens in sides),
        )


class Group(Used):
    by: str
    name: str
    # Of all the finished requests' engine time. The shares of each `by` add up to 1.
    share: float


class Groups(Struct):
    usage: Used | None
    groups: list[Group]


def section(reader: Reader) -> Section[Groups]:
    by_kind: dict[str, dict[str, Usage]] = {by: {} for by in _WITHOUT}
    for group, usage in reader.totals.usage.items():
        by, _, name = group.partition("/")
        by_kind.get(by, {})[name] = usage
    everyone = Usage()
    for usage in by_kind["route"].values():
        everyone.merge(usage)
    if (used := Used.of(everyone)).engine_s <= 0:
        return Section(Groups(None, []))
    groups = [group for by, own in by_kind.items() for group in _groups(by, own, everyone)]
    labels = {"header": reader.flags.group_header or "header"}
    rows = [
        (
            labels.get(each.by, each.by),
            each.name,
            whole(each.requests),
            f"{each.engine_s:,.1f}",
            percent(each.share),
            *(whole(s) for s in (each.input_s_per_million, each.output_s_per_million)),
        )
        for each in groups
    ]
    headers = ("by", "name", "requests", "engine s", "share", "s/M input", "s/M output")
    sides = {"input": used.input_s_per_million, "output": used.output_s_per_million}
    prices = [f"{s:,.0f} s for a million {side} tokens" for side, s in sides.items() if s]
    return Section(
        Groups(used, groups),
        _largest(groups, labels),
        Table("Who used the engine", headers, rows) if rows else None,
        [f"The engine worked {listed(prices)}."] if prices else [],
    )


def _groups(by: str, own: dict[str, Usage], everyone: Usage) -> list[Group]:
    named, rest = [pair for pair in own.items() if pair[0]], structs.replace(everyone)
    for _, usage in named:
        rest.merge(usage, -1)
    if named and rest.requests > 0:
        named.append((_WITHOUT[by], rest))
    groups, all_s = [], Used.of(everyone).engine_s
    for name, usage in named:
        used = Used.of(usage)
        share = round(used.engine_s / all_s, 6)
        groups.append(Group(**structs.asdict(used), by=by, name=name, share=share))
    return sorted(groups, key=lambda group: (-group.share, group.name))


def _largest(groups: list[Group], labels: dict[str, str]) -> list[Finding]:
    """One fact, for the first kind that has several groups."""
    for by in _WITHOUT:
        if len(own := [group for group in groups if group.by == by]) > 1:
            shares = [f"{group.name} {group.share:.0%}" for group in own[:_NAMED]]
            shares += [f"the rest {sum(each.share for each in own[_NAMED:]):.0%}"] * bool(
                own[_NAMED:]
            )
            text = f"The engine's time by {labels.get(by, by)}: {listed(shares)}."
            return [Finding("groups", text, problem=False)]
    return []
