"""Every variable, in one model. docs/settings.md is generated from it."""

import difflib
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from vllm_probe.formats.names import ALWAYS_TIMED
from vllm_probe.formats.slo import parse_slo

PREFIX = "BI100_PROFILE"
# These carry credentials, or a request's id.
_PRIVATE_HEADER = re.compile(
    r"authoriz|authenticat|auth$|cookie|key|token|secret|passw|credential|session|signature|jwt"
    r"|bearer|assertion|cert|csrf|xsrf|oidc-data|request.?id",
    re.IGNORECASE,
)


class SettingsError(ValueError):
    pass


def _switch(value: object) -> object:
    if value not in ("0", "1", False, True):
        raise ValueError
    return value


def _globs(value: str) -> str:
    globs = [glob.strip() for glob in value.split(",") if glob.strip()]
    if not all(re.fullmatch(r"[A-Za-z0-9_.*?!\[\]-]+", glob) for glob in globs):
        raise ValueError
    return ",".join(globs) or "*"


def _targets(value: str) -> str:
    parse_slo(value)
    return value


def _header(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) or _PRIVATE_HEADER.search(name):
        raise ValueError
    return name.lower()


Switch = Annotated[bool, BeforeValidator(_switch)]


def _variable(suffix: str, default: object, allowed: str, meaning: str, **limits: Any) -> Any:
    return Field(default, alias=PREFIX + suffix, title=allowed, description=meaning, **limits)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, case_sensitive=True, env_ignore_empty=True)

    enabled: Switch = _variable(
        "", False, "0 or 1", "Turns the probe on. While it is off, the others are ignored."
    )
    mode: Annotated[Literal["event", "sync"], BeforeValidator(str.lower)] = _variable(
        "_MODE",
        "event",
        "event or sync",
        "`event` reads timers later. `sync` waits for the device around each region, which is "
        "slow, and also logs `[BI100_PROFILE] name ms`.",
    )
    filter: Annotated[str, AfterValidator(_globs)] = _variable(
        "_FILTER",
        "*",
        "comma-separated globs, such as layer.*,*.all_reduce",
        "The regions and counters to keep. Globs match whole names, case-sensitively. "
        "`step.execute`, `step.sample` and `model.forward` are always timed.",
    )
    include_startup: Switch = _variable(
        "_INCLUDE_STARTUP", False, "0 or 1", "Also record warm-up forwards, as phase `startup`."
    )
    auto: Switch = _variable(
        "_AUTO", True, "0 or 1", "0 makes no automatic records; only hand-placed calls do."
    )
    dir: Path = _variable(
        "_DIR",
        "./vllm-probe",
        "a path",
        "Holds one folder per launch. If it cannot be written, the probe warns and uses the "
        "temporary directory.",
    )
    max_mb: int = _variable(
        "_MAX_MB",
        1024,
        "a whole number from 1",
        "Cap on the probe's files in that directory, in MB; [a small or full volume]"
        "(formats.md#when-the-volume-fills) lowers it. Raw records go first, then requests, "
        "then a failed launch's last minute, then rollups, and bundles last. Other files are never "
        "touched.",
        ge=1,
    )
    log_every: int | None = _variable(
        "_LOG_EVERY",
        None,
        "a whole number from 0",
        "Print every Nth record to the server log; 0 for none. Unset: the first 1,000 steps, "
        "then every 499th. A call of bi100_profile_flush always prints. "
        "Files and metrics get all.",
        ge=0,
    )
    detail_every: int = _variable(
        "_DETAIL_EVERY",
        128,
        "a whole number from 0",
        "Time the layers on the first 16 and every Nth forward of each phase; 0 for never.",
        ge=0,
    )
    per_layer: Switch = _variable(
        "_PER_LAYER",
        False,
        "0 or 1",
        "Also name regions by layer (`L3.mlp`). These are in records only, and part of no sum.",
    )
    graphs: Switch = _variable("_GRAPHS", False, "0 or 1", "Time regions inside CUDA graphs.")
    hang_seconds: float = _variable(
        "_HANG_SECONDS",
        60,
        "a number from 1 to 86400",
        "A forward older than this gets a hang bundle. Nothing is killed.",
        ge=1,
        le=86_400,
    )
    stall_ms: float = _variable(
        "_STALL_MS",
        100,
        "a number from 1 to 3600000",
        "Event-loop stalls and GC pauses from this length are recorded.",
        ge=1,
        le=3_600_000,
    )
    slo: Annotated[str, AfterValidator(_targets)] | None = _variable(
        "_SLO",
        None,
        "targets in ms, such as ttft:2000,tpot:100,e2el:30000",
        "Your [latency targets](requests.md#targets), or any of them. The metrics, the rollups and "
        "every command judge this launch by them.",
    )
    group_header: Annotated[str, AfterValidator(_header)] | None = _variable(
        "_GROUP_HEADER",
        None,
        "the name of an HTTP header that carries no credentials, such as x-tenant",
        "[Total the engine's time](requests.md#who-uses-the-server) by this header's value, which "
        "is then saved and exported.",
    )
    nccl_check: Switch = _variable(
        "_NCCL_CHECK", False, "0 or 1", "Measure the tensor-parallel all-reduce at start-up."
    )
    memory_snapshot: Switch = _variable(
        "_MEMORY_SNAPSHOT", False, "0 or 1", "Keep allocator history; dump it on out-of-memory."
    )
    nan_check: Switch = _variable(
        "_NAN_CHECK",
        False,
        "0 or 1",
        "Name the first module whose output is not finite. Needs `--enforce-eager`, and waits "
        "for the device once a forward.",
    )

    def keeps(self, name: str) -> bool:
        return name in ALWAYS_TIMED or any(
            fnmatchcase(name, glob) for glob in self.filter.split(",")
        )


VARIABLES = {str(field.alias): field for field in Settings.model_fields.values()}


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        names = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
        raise SettingsError(
            "; ".join(
                f"{name}={os.environ[name]!r} is not allowed: use {VARIABLES[name].title}"
                for name in names
            )
        ) from None


def in_vendor_warm_up() -> bool:
    """Whether a vendor's build has set BI100_IN_STARTUP_PROFILE, as it does around its warm-up."""
    return os.environ.get("BI100_IN_STARTUP_PROFILE") == "1"


def unknown_variable_warnings() -> list[str]:
    """Other BI100_* names belong to vendor builds, so they get none."""
    return [
        f"{name!r} is not a setting and is ignored. "
        f"Did you mean {difflib.get_close_matches(name, VARIABLES, n=1, cutoff=0)[0]}?"
        for name in sorted(os.environ)
        if name.startswith(PREFIX + "_") and name not in VARIABLES
    ]
