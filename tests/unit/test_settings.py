import re
from pathlib import Path

import pytest

from vllm_probe.agent.metrics.catalogue import METRICS, PREFIX
from vllm_probe.settings import VARIABLES, SettingsError, load_settings, unknown_variable_warnings

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MODE", "fast"),
        ("AUTO", "true"),
        ("GRAPHS", "2"),
        ("MAX_MB", "0"),
        ("MAX_MB", "1GB"),
        ("LOG_EVERY", "-1"),
        ("DETAIL_EVERY", "1.5"),
        ("HANG_SECONDS", "nan"),
        ("STALL_MS", "inf"),
        ("FILTER", "layer.mlp layer.moe"),
        ("SLO", "ttft:2s"),
    ],
)
def test_a_refusal_names_the_variable_its_value_and_what_is_allowed(configure, name, value):
    configure(**{name: value})
    with pytest.raises(SettingsError) as refusal:
        load_settings()
    variable = f"BI100_PROFILE_{name}"
    assert (
        str(refusal.value)
        == f"{variable}={value!r} is not allowed: use {VARIABLES[variable].title}"
    )


def test_empty_means_unset(configure):
    configure()
    defaults = load_settings()
    configure(**{name.removeprefix("BI100_PROFILE_"): "" for name in list(VARIABLES)[1:]})
    assert load_settings() == defaults
    assert (defaults.detail_every, defaults.log_every, defaults.dir) == (
        128,
        None,
        Path("vllm-probe"),
    )


def test_only_a_misspelt_name_of_ours_gets_a_warning(configure, monkeypatch):
    configure(HANG_SECS=5)
    monkeypatch.setenv("BI100_MOE_KERNEL", "1")
    (warning,) = unknown_variable_warnings()
    assert warning.endswith("Did you mean BI100_PROFILE_HANG_SECONDS?")


def settings_table():
    def shown(default):
        return (
            "unset"
            if default is None
            else f"`{int(default) if default is True or default is False else default}`"
        )

    return "\n".join(
        f"| `{name}` | {shown(field.default)} | {field.description} |"
        for name, field in VARIABLES.items()
    )


def test_the_docs_table_is_made_from_the_model():
    table = settings_table()
    assert table in (DOCS / "settings.md").read_text(), f"docs/settings.md should hold:\n{table}"


def test_the_docs_list_every_metric_and_no_other():
    listed = re.findall(r"^\| `(vllm_probe_\w+)`", (DOCS / "metrics.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PREFIX + name for name in METRICS)
