#!/usr/bin/env python3
"""How well `plan`'s own fit and replay predict real GPUs, from a folder of their step logs.

step_logs.py says which logs these are. A name is the GPU, the budget and a number: a6000_512_1.
"""

import argparse
import json
import sys
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.step_logs import read_log
from vllm_probe.analysis.simulate.costs import fit_costs
from vllm_probe.analysis.simulate.planner import Planner, Scenario
from vllm_probe.analysis.simulate.recorded import recorded_of
from vllm_probe.analysis.simulate.server import Server
from vllm_probe.formats.launch import Launch
from vllm_probe.formats.scheduler import Engine
from vllm_probe.ledger.cost import RunningCosts
from vllm_probe.ledger.ledger import Ledger
from vllm_probe.ledger.sizes import count_sizes

FIGURES = ("first token p50", "p99", "between tokens mean", "p99")
# The logs do not give the KV cache's size, and their authors say that all had 200 sequences.
BLOCKS, BLOCK_TOKENS, SEQS = 10**7, 16, 200


def settled(rows):
    ledger = Ledger(lambda _: None)
    ledger.add_steps(rows)
    return ledger.settle()


def step_errors(log):
    """Of the replay's costs and the ledger's, fitted on the first half and judged on the second."""
    half = len(log.steps) // 2
    fitted, held_out = settled(log.steps[:half]), settled(log.steps[half:])
    costs, running = fit_costs(count_sizes({}, fitted).values()), RunningCosts()
    for step in fitted:
        running.learn(step.work, step.row.interval_us)
    return [
        fmean(abs((expected(step.work) or 0) / step.row.interval_us - 1) for step in held_out)
        for expected in (costs.expected_us, running.model.expected)
    ]


def planner_of(log):
    about = {"run": "log", "host": ""}
    launch = Launch(
        **about, created_at="", versions={"vllm": "0.9.1"}, argv=[], flags={}, settings={}
    )
    engine = Engine(
        **about, pid=0, dp_rank=0, id_key="", kv_blocks=BLOCKS, kv_block_tokens=BLOCK_TOKENS,
        max_num_seqs=min(log.budget, max(SEQS, *(step.running for step in log.steps))),
        max_num_batched_tokens=log.budget,
    )  # fmt: skip
    return Planner(recorded_of(Server(launch, engine), log.requests, settled(log.steps)), None)


def errors(predicted, real):
    return [a / b - 1 for a, b in zip(predicted.values[:4], real.values[:4], strict=True)]


def predict_other(fitted, other):
    """The other run's requests at its budget. Only the first run's times go into this."""
    planner = Planner(replace(fitted.recorded, traffic=other.recorded.traffic), None)
    planner.figures, planner.replayed = fitted.figures, fitted.replayed
    limits = other.limits
    changes = {"max_num_batched_tokens": limits.step_tokens, "max_num_seqs": limits.seqs}
    return planner.predict(Scenario(changes))


def measure(folder, say):
    paths = sorted(path for path in folder.iterdir() if ".jsonl" in path.suffixes)
    if not (logs := list(map(read_log, paths))):
        sys.exit(f"{folder} has no .jsonl or .jsonl.xz file.")
    planners = {log.name: planner_of(log) for log in logs}
    held_out, replayed, other, holds, widths = [], [], [], [], []
    say(f"{'':44}{'a step':>7}  " + ", ".join(FIGURES))
    for log in logs:
        own = errors(planners[log.name].replayed, planners[log.name].figures)
        held_out.append(step_errors(log))
        replayed += own
        say(f"{log.name:44}{held_out[-1][0]:7.1%}" + "".join(f"{each:+8.0%}" for each in own))
    for one, two in permutations(logs, 2):
        if one.gpu == two.gpu and abs(one.budget / two.budget - 1) > 0.05:
            real = planners[two.name].figures
            predicted = predict_other(planners[one.name], planners[two.name])
            other += (own := errors(predicted, real))
            ends = list(zip(predicted.low.values, real.values, predicted.high.values, strict=True))
            holds += (inside := [low <= value <= high for low, value, high in ends[:4]])
            widths += [high / low for low, _, high in ends[:4]]
            cells = (f"{e:+7.0%}{' ' if ok else '!'}" for e, ok in zip(own, inside, strict=True))
            say(f"{one.name + ' -> ' + two.name:52}" + "".join(cells))
    say("A ! marks a figure outside its range.")
    return {
        "logs": len(logs),
        "pairs": len(other) // len(FIGURES),
        "step_error": fmean(each for each, _ in held_out),
        "ledger_step_error": fmean(each for _, each in held_out),
        "replay_error": median(map(abs, replayed)),
        "other_budget_error": median(map(abs, other)) if other else None,
        "range_holds": fmean(holds) if other else None,
        "range_width": median(widths) if other else None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    found = measure(options.folder, bool if options.json else print)
    found = {name: value and round(value, 4) for name, value in found.items()}
    lines = (f"{name}: {value}" for name, value in found.items())
    print(json.dumps(found, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
