#!/usr/bin/env python3
"""Checks the CUDA timing path on this machine's GPU, and prints the figures. Needs torch alone,
and 16 GB on the card. Exits 1 if a figure is past its limit."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def main() -> int:
    import torch

    if not torch.cuda.is_available():
        print("Skipped: torch finds no CUDA GPU.")
        return 0
    from tests.gpu import measure

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    eager, steps, graph = measure.eager_accuracy(), measure.step_cost(), measure.graph_timing()
    agreements = [
        ("prefill: events, wall clock", eager["forward_ms"], eager["forward_wall_ms"], 0.02),
        (
            "delay in one MLP: found, planted",
            eager["delay_in_mlp_ms"],
            eager["delay_wall_ms"],
            0.02,
        ),
        ("graph: sum of regions, replay", graph["regions_ms"], graph["replay_ms"], 0.03),
        ("graph: layer.mlp, MLPs alone", graph["mlp_region_ms"], graph["mlps_alone_ms"], 0.03),
    ]
    rows = [
        (f"{what}: {ours:.3f}, {theirs:.3f} ms", ours / theirs - 1, limit)
        for what, ours, theirs, limit in agreements
    ]
    rows += [
        (f"cost on a {steps['graph_ms']:.2f} ms replay", steps["graph_cost"], 0.01),
        (f"cost on a {steps['eager_ms']:.2f} ms eager step", steps["eager_cost"], None),
        (f"cost on the replay with {graph['nodes']} event nodes", graph["cost"], 0.01),
    ]
    failed = False
    for text, share, limit in rows:
        past = limit is not None and abs(share) > limit
        failed |= past
        verdict = "" if limit is None else f"{'FAILED' if past else 'ok'} (limit {limit:.0%})"
        print(f"{text:<64}{share:+8.2%}  {verdict}")
    print(f"An empty pair of event nodes reads {graph['empty_pair_us']:.2f} us.")
    print("Self times in the graph, in ms:", graph["regions"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
