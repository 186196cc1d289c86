"""The estimate of a forward's parts, against a server whose true costs are known."""

import csv
import random
from statistics import fmean

import pytest

from tests.unit.analysis.workload import command, serve, summary, write_launch

PARTS = ("fixed_ms", "tokens_ms", "context_ms")


def launch(directory, *, context_in="layer.full_attn", varied=True, sums=True, **options):
    """A launch folder, and each step's phase and true parts. One step in 50 is far too slow."""
    rng, truth = random.Random(1), {}

    def plant(step):
        decoding = rng.randint(1, 64) if varied else 8
        context = decoding * (rng.randint(100, 8000) if varied else 1000)
        chunk, before = (rng.randint(64, 2048), rng.randint(0, 30_000))
        chunk *= varied and step.number % 4 == 3
        attention = round(chunk * (before + chunk / 2))
        parts = 7 if chunk else 5, 0.03 * decoding + 0.02 * chunk, 3e-5 * context + 1e-6 * attention
        step.phase = "mixed" if chunk else "decode"
        truth[step.number] = step.phase, parts
        step.metadata = {"decode_tokens": decoding, "prefill_tokens": chunk}
        step.metadata |= {"decode_context": context, "prefill_attention": attention} if sums else {}
        noise = rng.lognormvariate(0, 0.02) * (6 if step.number % 50 == 20 else 1)
        for own in step.ms:
            own.update(dict.fromkeys(own, 0))
            own["layer.mlp"], own["layer.full_attn"] = (
                share * noise * (parts[0] + parts[1]) for share in (0.9, 0.1)
            )
            own[context_in] += noise * parts[2]

    options = {"detail_every": 0} | options
    return write_launch(directory, serve(600, plant=plant, **options)), truth


def exported(folder, path):
    command("export", folder, "-o", path)
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_parts_are_found_with_no_layer_timed(tmp_path):
    folder, truth = launch(tmp_path, ranks=2)
    result = summary(folder)
    assert {row["phase"] for row in result["estimate"]} == {"decode", "mixed"}
    for row in result["estimate"]:
        own = [parts for phase, parts in truth.values() if phase == row["phase"]]
        true = list(map(fmean, zip(*own, strict=True)))
        assert [row[key] for key in PARTS] == pytest.approx(true, abs=0.02 * sum(true))
        assert (row["steps"], row["timed"], row["withheld"]) == (len(own), None, None)
    (fact,) = (each for each in result["findings"] if each["kind"] == "estimate")
    assert not fact["problem"] and fact["text"] in command("summary", folder, "--details").stdout
    command("report", folder, "-o", tmp_path / "page.html")
    assert "context ms" in (tmp_path / "page.html").read_text()


def test_export_gives_it_for_every_step(tmp_path):
    folder, truth = launch(tmp_path, ranks=2, detail_every=32)
    rows = exported(folder, tmp_path / "a.csv")
    assert len(rows) == 2 * len(truth)
    for row in rows:
        _, true = truth[int(row["step"])]
        parts = [float(row[f"estimate_{key}"]) for key in PARTS]
        assert parts == pytest.approx(true, abs=0.06 * sum(true))


def test_it_is_set_beside_the_timed_attention(tmp_path):
    rows = summary(launch(tmp_path, detail_every=7)[0])["estimate"]
    assert len(rows) == 2
    for row in rows:
        timed = row["timed"]
        assert 0.6 * timed["attention_ms"] < timed["context_ms"] < timed["attention_ms"]
        assert row["withheld"] is None


def test_it_is_withheld_if_the_timed_attention_contradicts_it(tmp_path):
    folder, _ = launch(tmp_path, detail_every=7, context_in="layer.mlp")
    result, text = summary(folder), command("summary", folder, "--details").stdout
    assert len(result["estimate"]) == 2
    for row in result["estimate"]:
        assert row["withheld"] in text and [row[key] for key in PARTS] == [None] * 3
    assert "estimate" not in [each["kind"] for each in result["findings"]]
    assert {row["estimate_context_ms"] for row in exported(folder, tmp_path / "a.csv")} == {""}


@pytest.mark.parametrize("lack", [{"varied": False}, {"sums": False}])
def test_it_is_left_out_without_varied_batches_and_their_sums(lack, tmp_path):
    folder, _ = launch(tmp_path, **lack)
    assert summary(folder)["estimate"] == []
    assert "Estimate of a forward" not in command("summary", folder, "--details").stdout
