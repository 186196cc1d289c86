"""vLLM's metrics of any past period, from a Prometheus server's HTTP API.

The number of queries is the same for any number of replicas and any period.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import msgspec

from vllm_probe.analysis.read.endpoint import Endpoint, Reply, ScrapeError
from vllm_probe.analysis.read.errors import InputError
from vllm_probe.analysis.read.selection import DAY_US, Period, Selection
from vllm_probe.analysis.vllm_stats import series
from vllm_probe.analysis.vllm_stats.load import Load
from vllm_probe.analysis.vllm_stats.replica import Replica, Source
from vllm_probe.analysis.vllm_stats.series import EngineKey, Scrape
from vllm_probe.causes.finding import Finding
from vllm_probe.redact.redactor import redact_secrets
from vllm_probe.wording import date_and_time

TOKEN_VARIABLE = "PROMETHEUS_TOKEN"
_DEFAULT_US = 3600 * 10**6
# Readings of all engines together, and of each. Prometheus refuses over 11,000 points a series.
_READINGS, _FEWEST_POINTS, _MOST_POINTS = 12_000, 60, 3600
_MAX_ENGINES = 1000
_TIMEOUT_S, _MAX_BYTES = 120, 400_000_000
_MATCHER = re.compile(
    r"""\s*([a-zA-Z_]\w*)\s*(=~|!~|!=|=)\s*(?:"(.*)"|'(.*)'|(.*?))\s*""", re.DOTALL
)


class _Series(msgspec.Struct):
    metric: dict[str, str] = {}
    values: list[tuple[float, str]] = []
    value: tuple[float, str] | None = None


class _Data(msgspec.Struct):
    result: list[_Series] = []


class _Answer(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []


class NotPrometheusError(ScrapeError):
    pass


class Prometheus:
    """The token is sent only once the server has asked for a login, and never after a redirect."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.warnings = endpoint, list[str]()
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        self._headers: dict[str, str] = {}
        # Its clock decides, since this machine's may differ.
        now = self.query("query", timeout_s=None, query="vector(time())")
        if not (now and now[0].value):
            raise NotPrometheusError("it does not answer a query as Prometheus does")
        self.now_us = round(1e6 * now[0].value[0])

    def query(
        self, route: str, timeout_s: float | None = _TIMEOUT_S, **fields: object
    ) -> list[_Series]:
        reply = self._get(route, fields, timeout_s)
        if reply.status in (401, 403) and self._token and not self._headers:
            if not re.fullmatch(r"[ -~]+", self._token):
                raise InputError(f"{TOKEN_VARIABLE} has a character that no token can have.")
            self._headers = {"Authorization": f"Bearer {self._token}"}
            reply = self._get(route, fields, timeout_s)
        if reply.status in (401, 403):
            cure = f"It refused the token in {TOKEN_VARIABLE}" if self._token else ""
            raise ScrapeError(
                f"it refused the login, with HTTP status {reply.status}. "
                + (cure or f"For Prometheus, put a bearer token in {TOKEN_VARIABLE}")
                + ". A user and password go in the URL"
            )
        try:
            answer = msgspec.json.decode(reply.body, type=_Answer)
        except msgspec.DecodeError:
            # What asked for the token, and took it, is the server that the user meant.
            error = ScrapeError if self._headers else NotPrometheusError
            raise error(reply.fault or "its reply is not Prometheus's") from None
        if answer.status != "success" or answer.data is None:
            raise ScrapeError(f"it refused a query: {self._safe(answer.error)}")
        self.warnings += [f"Prometheus warns: {self._safe(each)}" for each in answer.warnings[:3]]
        return answer.data.result

    def _get(self, route: str, fields: dict[str, object], timeout_s: float | None) -> Reply:
        return self.endpoint.get(f"/api/v1/{route}", fields, self._headers, timeout_s, _MAX_BYTES)

    def _safe(self, text: str) -> str:
        return redact_secrets(text.replace(self._token, "***") if self._token else text)[:300]

    def period(self, selection: Selection) -> Period:
        """Without --since, the hour before its end. A duration counts back from now."""
        day = Period(self.now_us - DAY_US + 1, self.now_us)
        period = selection.window(day, self.now_us, []).period
        last_us = min(period.last_us, self.now_us)
        first_us = last_us - _DEFAULT_US if selection.since is None else period.first_us
        if last_us - first_us < 10**6:
            now = date_and_time(self.now_us, seconds=True)
            raise InputError(f"{selection.describe()} is no past period. It is now {now} UTC.")
        return Period(first_us, last_us)

    def read(self, period: Period, labels: Sequence[str]) -> Source:
        matchers = "".join(map(_matcher, labels))
        first_s, last_s = period.first_us / 1e6, period.last_us / 1e6
        whole, at = f"[{math.ceil(last_s - first_s)}s]", f"{last_s:.3f}"

        def select(*names: str) -> str:
            return f'{{__name__=~"{series.PREFIX}(?:{"|".join(names)})"{matchers}}}'

        def latest(name: str) -> list[_Series]:
            return self.query("query", query=f"last_over_time({select(name)}{whole})", time=at)

        engines = len(latest(series.RUNNING))
        if engines > _MAX_ENGINES:
            raise InputError(
                f"That is {engines:,} engines, of {_MAX_ENGINES:,} at most. Use --label."
            )
        points = min(_MOST_POINTS, max(_FEWEST_POINTS, _READINGS // max(1, engines)))
        step_s = max(1, math.ceil((last_s - first_s) / points))
        start = f"{last_s - (last_s - first_s) // step_s * step_s:.3f}"
        found, scraped = (
            self.query("query_range", query=query, start=start, end=at, step=step_s)
            for query in (
                select(*series.GAUGES, *series.COUNTERS),
                f"timestamp({select(series.RUNNING)})",
            )
        )
        settings = [each.metric for each in latest(series.SETTINGS)]
        starts = _starts(_scrapes(found, scraped), settings, self.endpoint.name)
        if engines and not starts:
            raise InputError(
                f"Under two scrapes show in this period, read every {step_s:,} s. Give a longer "
                "period, or a shorter one around them."
            )
        if not starts:
            raise InputError(
                f"{self.endpoint.name} has no metrics of vLLM {period.describe()}"
                + f" with {', '.join(labels)}" * bool(labels)
                + ". Check that it scrapes vLLM's /metrics, or give another period with --since."
            )
        buckets: defaultdict[EngineKey, Scrape] = defaultdict(Scrape)
        for name in series.BUCKETS:
            for each in self.query("query", query=f"increase({select(name)}{whole})", time=at):
                if each.value and (figure := series.figure_of(f"vllm:{name}", each.metric)):
                    series.put(
                        buckets[series.engine_key(each.metric)], figure, float(each.value[1])
                    )
        for key, own in starts.items():
            own[-1].load.count(buckets[key].counters)
        what = f"Prometheus at {self.endpoint.name}" + f" every {step_s:,} s" * (step_s > 15)
        source = Source("prometheus", [], what, [*dict.fromkeys(self.warnings)])
        newest_s = max(own[-1].load.last_s or 0 for own in starts.values())
        # Each target is scraped at its own moment, and one scrape may fail.
        late_s = 3 * max(step_s, *(own[-1].load.last.seconds for own in starts.values()))
        for *earlier, last in starts.values():
            is_gone = (last.load.last_s or 0) < newest_s - late_s
            source.earlier += earlier + [last] * is_gone
            source.replicas += [last] * (not is_gone)
        if newest_s < last_s - late_s:
            ended = date_and_time(round(1e6 * newest_s), seconds=True)
            text = f"No server has been scraped since {ended}."
            advice = "If it should be up, run `vllm-probe explain` on its log."
            source.remarks.append(Finding("unread", text, problem=False, advice=advice))
        return source


def _matcher(label: str) -> str:
    """The value is quoted, so that it stays a value."""
    if not (match := _MATCHER.fullmatch(label)):
        raise InputError(
            f"--label {label!r} must look like namespace=prod, pod!=canary or 'pod=~llama-.*'."
        )
    value = next(each for each in match.groups()[2:] if each is not None)
    return f",{match[1]}{match[2]}{json.dumps(value, ensure_ascii=False)}"


def _scrapes(found: list[_Series], scraped: list[_Series]) -> dict[EngineKey, dict[float, Scrape]]:
    """By the time of each scrape. Prometheus repeats one at every step, for up to five minutes."""
    times_s = {series.engine_key(each.metric): dict(each.values) for each in scraped}
    engines: defaultdict[EngineKey, dict[float, Scrape]] = defaultdict(lambda: defaultdict(Scrape))
    for each in found:
        if figure := series.figure_of(each.metric.get("__name__", ""), each.metric):
            key = series.engine_key(each.metric)
            scrapes, own_s = engines[key], times_s.get(key, {})
            for step_s, value in each.values:
                series.put(scrapes[float(own_s.get(step_s, step_s))], figure, float(value))
    return engines


def _starts(
    engines: dict[EngineKey, dict[float, Scrape]], settings: list[dict[str, str]], name: str
) -> dict[EngineKey, list[Replica]]:
    """Each engine's starts, oldest first. A new one shows by its counters' falling back."""
    starts: dict[EngineKey, list[Replica]] = {}
    for key, own_name in zip(engines, series.name_engines(list(engines), name), strict=True):
        pairs = list(pairwise(sorted(engines[key].items())))
        # While it was not scraped, its state is not known.
        longest_s = 2 * median([later[0] - earlier[0] for earlier, later in pairs] or [0])
        for (earlier_s, earlier), (time_s, scrape) in pairs:
            if key not in starts or scrape.was_reset_since(earlier):
                load = Load(series.flags_for(key, [*settings], scrape))
                model = dict(key).get("model_name")
                starts.setdefault(key, []).append(Replica(own_name, load, model))
            reading = scrape.reading(earlier, time_s, min(time_s - earlier_s, longest_s))
            starts[key][-1].load.add(reading)
    return starts
