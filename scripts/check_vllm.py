#!/usr/bin/env python3
"""Checks the probe's table against vLLM wheels or source trees, by reading them.

It needs only the standard library, and neither installs nor imports vLLM. It exits 1 if one of
them lacks something that the table expects of its release.
"""

import argparse
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.vllm_source import NotVllm, Source
from vllm_probe.adapters import table
from vllm_probe.formats.releases import FLAGS, release_of

# The releases that scripts/test.sh serves with.
SERVED = {
    "0.6.3": "Served, one rank",
    "0.10.2": "Served",
    "0.11.2": "Served",
    "0.19.1": "Served, also on Ray's compiled graph",
    "0.32.0": "Served in CI, and on Ray V2",
    "0.35.0": "Served in CI",
}


@dataclass(frozen=True)
class Result:
    version: str
    supported: bool
    checked: int = 0
    problems: tuple[str, ...] = ()
    # The features that its release is not expected to have.
    absent: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return self.supported and not self.problems


def check(source: Source, version: str | None) -> Result:
    release = (0, 6, 3) if source.is_v0 else release_of(version)
    name = version or "of no known version, taken for the newest"
    if not table.is_supported(release):
        return Result(name, supported=False)
    of_vllm = [entry for entry in table.TABLE if entry.places[0].module.startswith("vllm.")]
    entries = [entry for entry in of_vllm if release in entry.releases]
    flags = [flag for flag, releases in FLAGS.items() if release in releases]
    problems = [e.complaint for e in entries if not any(source.defines(*at) for at in e.places)]
    problems += [f"It has no {f}, which advice names." for f in flags if not source.has_flag(f)]
    features = {entry.feature for entry in table.TABLE if release in entry.releases}
    absent = dict.fromkeys(entry.feature for entry in of_vllm if entry.feature not in features)
    return Result(name, True, len(entries) + len(flags), tuple(problems), tuple(absent))


def as_text(result: Result) -> str:
    if not result.supported:
        return f"vLLM {result.version} is not supported. The probe needs {table.SUPPORTED}."
    found = result.checked - len(result.problems)
    lines = [f"vLLM {result.version} has {found} of the {result.checked} names that it should."]
    lines += result.problems
    lines += [f"{feature}: not in this release." for feature in result.absent]
    return "\n  ".join(lines)


def as_row(result: Result) -> str:
    if not result.supported:
        return f"| {result.version} | Not supported | | |"
    how = SERVED.get(result.version, "Only read")
    found = f"{result.checked - len(result.problems)} of {result.checked}"
    return f"| {result.version} | {how} | {found} | {'; '.join(result.absent)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="WHEEL_OR_TREE")
    parser.add_argument("--version", help="the release of a checkout that has not been built")
    parser.add_argument(
        "--markdown", action="store_true", help="print a table, a row for each release"
    )
    options = parser.parse_args()
    results = []
    for path in options.paths:
        try:
            source = Source(path)
            results.append(check(source, options.version or source.version))
        except (NotVllm, OSError, SyntaxError, ValueError, zipfile.BadZipFile) as error:
            parser.exit(2, f"Cannot read {path}: {error}.\n")
    results.sort(key=lambda result: release_of(result.version))
    if options.markdown:
        print(
            "| vLLM | How it was checked | Names found | Not in this release |\n|---|---|---|---|"
        )
    print(*map(as_row if options.markdown else as_text, results), sep="\n")
    return 0 if all(result.fits for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
