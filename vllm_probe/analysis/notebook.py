"""What `vllm_probe.load` gives: a run's summary and tables, held in memory."""

import errno
import importlib
import io
import json
import os
import re
import shutil
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from vllm_probe.analysis.history.summary import summarize_paths
from vllm_probe.analysis.read import archives
from vllm_probe.analysis.read.archive_names import ARCHIVES, with_archive_names
from vllm_probe.analysis.read.database import open_database
from vllm_probe.analysis.read.errors import STDIN, InputError
from vllm_probe.analysis.read.selection import Selection
from vllm_probe.analysis.read.torch_trace import find_traces
from vllm_probe.analysis.render.tables import read_tables, write_table
from vllm_probe.analysis.traces.fold import fold
from vllm_probe.analysis.traces.summary import summarize_fold
from vllm_probe.analysis.vllm_stats.sources import read_source
from vllm_probe.analysis.vllm_stats.summary import summarize
from vllm_probe.formats.slo import Slo, parse_slo
from vllm_probe.wording import counted

_WIDTH = 100
# A process has one set of unpacked archives.
_UNPACKING = threading.Lock()


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """One of the tables that `vllm-probe export` writes."""

    name: str
    columns: list[str]
    _rows: int
    _parquet: bytes

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame`."""
        _library("pandas", "to_pandas")
        # pandas cannot read Parquet by itself.
        with open_database() as database:
            path = database.scratch / "table.parquet"
            path.write_bytes(self._parquet)
            return database.connection.read_parquet(str(path), hive_partitioning=False).df()

    def to_polars(self) -> Any:
        """A `polars.DataFrame`."""
        return _library("polars", "to_polars").read_parquet(io.BytesIO(self._parquet))

    def to_arrow(self) -> Any:
        """A `pyarrow.Table`."""
        source = _library("pyarrow", "to_arrow").BufferReader(self._parquet)
        return importlib.import_module("pyarrow.parquet").ParquetFile(source).read()

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        size = counted(len(self), "row")
        columns = textwrap.fill(f"Columns: {', '.join(self.columns)}", _WIDTH)
        return f"{self.name}: {size}. Use .to_pandas(), .to_polars() or .to_arrow().\n{columns}"


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """A run, as its files were when it was loaded. `notes` say what its tables lack."""

    path: str
    _summary: str
    notes: list[str]
    _tables: dict[str, Table] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        """What `vllm-probe summary --json` prints."""
        return dict(json.loads(self._summary))

    @property
    def requests(self) -> Table:
        """A row for each request that ended, with where its time went."""
        return self._table("requests")

    @property
    def steps(self) -> Table:
        """A row for each step of the scheduler, with where its time went."""
        return self._table("steps")

    @property
    def forwards(self) -> Table:
        """A row for each forward of each rank."""
        return self._table("forwards")

    @property
    def regions(self) -> Table:
        """A row for each region of a forward."""
        return self._table("regions")

    def _table(self, name: str) -> Table:
        if not self._tables:
            raise ValueError(f"{self.path} has no {name}, only a summary. {' '.join(self.notes)}")
        return self._tables[name]

    def __repr__(self) -> str:
        lines = [f"Run of {self.path}", f".summary(): {self.summary()['verdict']}"]
        lines += (f".{name}: {counted(len(own), 'row')}" for name, own in self._tables.items())
        return "\n".join(lines + self.notes)


def read_run(
    path: str | os.PathLike[str],
    since: str | datetime | None,
    until: str | datetime | None,
    slo: str | None,
) -> Run:
    name = os.path.expanduser(path)
    if name == STDIN or Path(name).is_fifo():
        raise ValueError("A pipe can be read only once. Save it to a file, and load that.")
    if not os.path.exists(name):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    selection = Selection(since=_as_text("since", since), until=_as_text("until", until))
    targets = _targets(slo)
    with _unpacking():
        try:
            return _read(name, selection, targets)
        except InputError as error:
            raise ValueError(_for_python(str(error))) from None


def _read(path: str, selection: Selection, slo: Slo | None) -> Run:
    if traces := find_traces([path]):
        found = summarize_fold(fold(traces, selection)).as_json()
        return Run(path, _as_json(found), ["A trace of torch's profiler has no tables."])
    if source := read_source([path], selection):
        if slo:
            source.notes.append(f"The targets ({slo}) cannot be judged without the probe.")
        found = summarize(source).as_json()
        return Run(path, _as_json(found), ["Tables need a server that ran with BI100_PROFILE=1."])
    with open_database() as database:
        summary = _as_json(summarize_paths(database, [path], selection, slo=slo)[0].as_json())
    with open_database() as database:
        try:
            relations, notes = read_tables(database, [path], selection, slo)
        except InputError as error:
            return Run(path, summary, [_for_python(str(error))])
        tables, draft = {}, database.scratch / "table.parquet"
        for name, relation in relations.items():
            write_table(relation, draft)
            rows = database.value("SELECT count(*) FROM read_parquet($path)", path=str(draft))
            tables[name] = Table(name, relation.columns, rows, draft.read_bytes())
    return Run(path, summary, list(map(with_archive_names, notes)), tables)


@contextmanager
def _unpacking() -> Iterator[None]:
    """An unpacked archive is otherwise kept until the process ends, which may be weeks away."""
    with _UNPACKING:
        earlier = set(ARCHIVES)
        try:
            yield
        finally:
            archives._unpack.cache_clear()
            for folder in set(ARCHIVES) - earlier:
                shutil.rmtree(folder, ignore_errors=True)
                del ARCHIVES[folder]


def _as_json(summary: dict[str, Any]) -> str:
    return with_archive_names(json.dumps(summary, allow_nan=False), as_json=True)


def _for_python(message: str) -> str:
    return re.sub(r"--(since|until)\b", r"\1", with_archive_names(message))


def _as_text(name: str, time: object) -> str | None:
    if time is None or isinstance(time, str):
        return time
    if isinstance(time, datetime):
        return time.isoformat(timespec="microseconds")
    raise TypeError(f"{name} must be a datetime or text such as '10m', not {type(time).__name__}.")


def _targets(slo: str | None) -> Slo | None:
    if slo is not None and not isinstance(slo, str):
        raise TypeError(f"slo must be text such as 'ttft:2000,tpot:100', not {type(slo).__name__}.")
    text = (os.environ.get("BI100_PROFILE_SLO") or None) if slo is None else slo
    try:
        return None if text is None else parse_slo(text)
    except ValueError as error:
        raise ValueError(f"slo or BI100_PROFILE_SLO: {error}.") from None


def _library(name: str, method: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        message = f"{method}() needs {name}. Run `pip install {name}`."
        raise ModuleNotFoundError(message, name=name) from None
