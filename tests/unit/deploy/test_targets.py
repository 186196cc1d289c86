"""The alerts for the targets, and what meeting the targets does to the other alerts."""

from tests.unit.deploy.test_deploy import (
    BUDGET,
    CAUSE_ALERTS,
    delayed,
    evaluate,
    judged,
    selector,
    series,
)
from vllm_probe.causes import CAUSES

FAST, SLOW = "VllmTargetsFastBurn", "VllmTargetsSlowBurn"
EVIDENCE = "`vllm-probe summary --since 10m` has the evidence, and tests the change."


def during(first, last, amount):
    return lambda minute: amount * (first <= minute < last)


def firing(minute, alert, *instances):
    query = f'count by (instance) (ALERTS{{alertname=~"{alert}", alertstate="firing"}})'
    return minute, query, {selector(instance=name): 1 for name in instances}


def on(instance, inputs):
    return [each | {"series": each["series"].replace("a:8000", instance)} for each in inputs]


def test_a_burn_alerts_by_its_rate_and_only_while_it_lasts(tmp_path):
    servers = {
        "at the budget": judged(100, 130, queueing=BUDGET),
        "just over": judged(100, 130, queueing=BUDGET, gap=0.2),
        "under fast": judged(100, 130, queueing=5.8 * BUDGET),
        "over fast": judged(100, 130, queueing=6.2 * BUDGET),
        "all miss from 60": judged(100, 130, queueing=during(60, 130, 100)),
        "a short burst": judged(100, 130, queueing=during(70, 73, 100)),
        "recovered at 70": judged(100, 130, queueing=during(0, 70, 100)),
        "idle from 70": judged(during(0, 70, 100), 130, queueing=during(0, 70, 100)),
        "always idle": judged(0, 130),
        "a handful": judged(0.1, 130, queueing=0.1),
        "one engine of two": judged(10, 130, gap=4) + judged(90, 130, dp_rank=1),
        "no targets": delayed("queueing", 0.5),
    }
    ended, steady = ("recovered at 70", "idle from 70"), ("just over", "under fast", "over fast")
    checks = [
        firing(65, FAST, "over fast", *ended),
        firing(65, SLOW, *steady, *ended),
        firing(77, FAST, "over fast"),
        firing(90, FAST, "over fast", "all miss from 60"),
        firing(90, SLOW, *steady, *ended, "all miss from 60"),
        firing(125, FAST, "over fast", "all miss from 60"),
        firing(125, SLOW, *steady, "all miss from 60"),
    ]
    evaluate(tmp_path, [each for name, own in servers.items() for each in on(name, own)], checks)


def test_a_burn_names_the_present_cause_of_most_misses_over_the_engines(tmp_path):
    inputs = [
        *judged(100, gap=during(0, 20, 60), lora=30, queueing=20),
        *judged(100, dp_rank=1, queueing=20),
        *judged(10_000, instance="b:8000", sampling=200),
    ]
    labels = {"job": "vllm", "instance": "a:8000", "model_name": "m", "pp_rank": "0"}
    alerts = [
        {
            "alertname": name,
            "eval_time": "26m",
            "exp_alerts": [
                {
                    "exp_labels": labels | {"severity": severity},
                    "exp_annotations": {
                        "summary": f"a:8000: over {share}% of the requests miss the targets.",
                        "description": f"The most frequent cause is `{cause}`. `vllm-probe summary "
                        f"--since {window}` has the evidence, and `vllm-probe plan` the flags or "
                        "the replicas that would meet the targets.",
                    },
                }
            ],
        }
        for name, severity, share, cause, window in (
            (FAST, "critical", 6 * BUDGET, "queueing", "5m"),
            (SLOW, "warning", BUDGET, "gap", "30m"),
        )
    ]
    evaluate(tmp_path, inputs, [], alerts)


def test_no_cause_alerts_by_its_share_while_enough_requests_meet_the_targets(tmp_path):
    causes = [delayed(kind, 1.05 * CAUSES[kind].share) for kind in CAUSE_ALERTS]
    slow = [causes[0][0], *(own for _, own in causes)]
    servers = {
        "met": judged(100, queueing=BUDGET),
        "met by 21": judged(4.2),
        "met by 19": judged(3.8),
        "missed": judged(100, queueing=BUDGET + 0.2),
        "no targets": [],
    }
    inputs = [each for name, own in servers.items() for each in on(name, slow + own)]
    alerting = ("met by 19", "missed", "no targets")
    evaluate(tmp_path, inputs, [firing(20, alert, *alerting) for alert in CAUSE_ALERTS.values()])


def test_a_freeze_alerts_although_the_targets_are_met_but_then_names_no_flag(tmp_path):
    froze = [
        *delayed("preemption", 0.001),
        series("freezes_total", "0x9 1x30", cause="preemption"),
        series("advice_info", "1x40", cause="preemption", flag="--max-num-seqs"),
    ]
    inputs = on("met", froze + judged(100)) + on("missed", froze + judged(100, preemption=10))
    labels = {"job": "vllm", "model_name": "m", "cause": "preemption", "severity": "warning"}
    labels |= dict.fromkeys(("tp_rank", "pp_rank", "dp_rank"), "0")
    expected = [
        {
            "exp_labels": labels | {"instance": name},
            "exp_annotations": {
                "summary": f"{name}: a stream stopped for over a second, because of `preemption`.",
                "description": f"It is over.{flag} {EVIDENCE}",
            },
        }
        for name, flag in (("met", ""), ("missed", " The flag is --max-num-seqs, untested."))
    ]
    alert = {"alertname": "VllmStreamFroze", "eval_time": "11m", "exp_alerts": expected}
    evaluate(tmp_path, inputs, [], [alert])
