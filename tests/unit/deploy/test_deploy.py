"""deploy/, through the real promtool and kubectl."""

import os
import re
import shutil
import subprocess
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest
import yaml

from tests.serving import dashboard
from tests.unit.analysis.replica_model import Replica, Traffic, slower
from vllm_probe.agent.metrics.catalogue import METRICS, PREFIX, PROCESS_LABELS, SHAPE_METRICS
from vllm_probe.agent.metrics.counters import Counters
from vllm_probe.agent.metrics.forwards import count_automatic, forward_seconds
from vllm_probe.analysis.summary.gpus import SLOWER_CLOCK_RATIO, THROTTLED_SHARE
from vllm_probe.analysis.summary.late_rank import LATE_SHARE, MIN_LATE_MS
from vllm_probe.causes import CAUSES
from vllm_probe.formats import layout
from vllm_probe.formats.slo import MET_SHARE
from vllm_probe.settings import VARIABLES

DEPLOY = Path(__file__).parents[3] / "deploy"
ALERTS = DEPLOY / "alerts.yaml"
FLEET = DEPLOY / "fleet-rules.yaml"
RULES, FLEET_RULES = (yaml.safe_load(p.read_text())["groups"][0]["rules"] for p in (ALERTS, FLEET))
QUERIES = dashboard.queries(rate_interval="5m")


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def selector(**labels):
    return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def series(name, values, rank=0, dp_rank=0, instance="a:8000", **labels):
    """One sample a minute, with exactly the labels that the probe exports."""
    assert set(labels) == set(METRICS[re.sub("_(sum|count)$", "", name)].labels)
    process = dict(zip(PROCESS_LABELS, ("m", rank, 0, dp_rank), strict=True))
    labels = selector(job="vllm", instance=instance, **process, **labels)
    return {"series": PREFIX + name + labels, "values": values}


def evaluate(tmp_path, inputs, checks, alerts=()):
    """Each check is a minute, a query, and the value expected for each set of labels.

    `alerts` are promtool's own `alert_rule_test`.
    """
    cases = [
        {
            "expr": query,
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": labels, "value": v} for labels, v in expected.items()],
        }
        for minute, query, expected in checks
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": cases}
    test["alert_rule_test"] = list(alerts)
    path = tmp_path / "test.yaml"
    path.write_text(yaml.safe_dump({"rule_files": [str(ALERTS), str(FLEET)], "tests": [test]}))
    promtool("test", "rules", path)


def ranks_waiting(*waits_s, forward_s=0.05):
    """Ranks with 600 forwards a minute, five of which time the all-reduce."""
    region = {"phase": "decode", "region": "tp.all_reduce"}
    shape = {"phase": "decode", "size": "1-8"}
    return [
        each
        for rank, wait_s in enumerate(waits_s)
        for each in (
            series("region_seconds_total", f"0+{5 * wait_s}x40", rank, **region),
            series("region_forwards_total", "0+5x40", rank, **region),
            series("forward_seconds_sum", f"0+{600 * forward_s}x40", rank, **shape),
            series("forward_seconds_count", "0+600x40", rank, **shape),
        )
    ]


def power_capped(*clocks):
    return [
        each
        for rank, clock in enumerate(clocks)
        for each in (
            series("gpu_throttled", "1x40", rank, uuid=f"GPU-{rank}", reason="power_cap"),
            series("gpu_clock_hertz", f"{clock}x40", rank, uuid=f"GPU-{rank}"),
        )
    ]


def power_capped_engines(*engines):
    """One GPU for each DP rank, given as its clock and its seconds in forwards a minute."""
    return [
        each
        for dp, (clock, busy_s) in enumerate(engines)
        for each in (
            series("gpu_throttled", "1x40", 0, dp, uuid=f"GPU-{dp}", reason="power_cap"),
            series("gpu_clock_hertz", f"{clock}x40", 0, dp, uuid=f"GPU-{dp}"),
            series("forward_seconds_sum", f"0+{busy_s}x40", 0, dp, phase="decode", size="1-8"),
        )
    ]


def in_flight(ages, **finished):
    """Rank 1, which has finished so many forwards of each phase."""
    return [
        series("forward_in_flight_seconds", ages, 1),
        *(
            series("forward_seconds_count", f"{count}x40", 1, phase=phase, size="1-8")
            for phase, count in finished.items()
        ),
    ]


def stalled(kind, values):
    return [series("stall_seconds_total", values, role="api_server", kind=kind)]


def delayed(cause, share, request_s=600):
    """Requests spend `request_s` a minute in the engine, and `share` of that on this cause."""
    return [
        series("request_seconds_total", f"0+{request_s}x40"),
        series("delay_seconds_total", f"0+{share * request_s}x40", cause=cause),
    ]


def judged(requests, minutes=40, dp_rank=0, instance="a:8000", **missed):
    """Requests a minute, and misses by cause. Each is a number, or a function of the minute."""

    def counter(name, amount, **labels):
        each = map(amount if callable(amount) else lambda _: amount, range(minutes))
        values = " ".join(f"{total:f}" for total in accumulate(each, initial=0))
        return series(name, values, "", dp_rank, instance, **labels)

    return [
        counter("slo_requests_total", requests),
        *(counter("slo_missed_total", n, cause=c) for c, n in ({"unknown": 0} | missed).items()),
    ]


# Of 100 requests, so many may miss.
BUDGET = round(100 * (1 - MET_SHARE))
CAUSE_ALERTS = {kind: cause.alert for kind, cause in CAUSES.items() if not cause.test}


def at_the_summarys_limits(times):
    """Rank 0 has so many times the least fault that `summary` names."""
    late_s, least_s = times * LATE_SHARE * 0.05, times * MIN_LATE_MS / 1000
    hot = series("gpu_throttled", f"{times * THROTTLED_SHARE}x40", uuid="0", reason="sw_thermal")
    slow_mhz = 1700 * (1 - times * (1 - SLOWER_CLOCK_RATIO))
    return {
        "a late rank": ("VllmLateRank", ranks_waiting(0.01, *[0.01 + late_s] * 3)),
        "a short forward": ("VllmLateRank", ranks_waiting(0, *[least_s] * 3, forward_s=0.001)),
        "a hot GPU": ("VllmGpuThrottled", [hot]),
        "a slow clock": ("VllmGpuThrottled", power_capped(slow_mhz, 1700, 1700, 1700)),
    }


def down(instance):
    return {"series": "up" + selector(job="vllm", instance=instance), "values": "1x9 0x30"}


# The alert, its input, and the TP ranks for which it fires at certain minutes.
SCENARIOS = {
    **{
        f"{cause} at {times} of the summary's limit": (
            alert,
            delayed(cause, times * CAUSES[cause].share),
            {3: [], 20: [0] * (times > 1)},
        )
        for cause, alert in CAUSE_ALERTS.items()
        for times in (0.95, 1.05)
    },
    "one freeze": (
        "VllmStreamFroze",
        [*delayed("gap", 0.001), series("freezes_total", "0x9 1x30", cause="gap")],
        {9: [], 10: [0], 20: []},
    ),
    "a fast burn": ("VllmTargetsFastBurn", judged(100, queueing=50), {4: [], 8: [""]}),
    "a slow burn": ("VllmTargetsSlowBurn", judged(100, queueing=10), {10: [], 20: [""]}),
    "a nearly idle server": ("VllmQueueing", delayed("queueing", 0.5, request_s=1), {20: []}),
    "no step": (
        "VllmEngineStuck",
        [
            series("no_step_seconds", "70 0 59 119 0"),
            series("inter_token_seconds_count", "0 9x9"),
        ],
        {0: [], 2: [], 3: [0], 4: []},
    ),
    "stuck": (
        "VllmForwardStuck",
        in_flight("0 59 119 0", prefill=1, decode=1),
        {1: [], 2: [1], 3: []},
    ),
    "a first compile, until it is too long for one": (
        "VllmForwardStuck",
        in_flight("0+60x30", startup=40, dummy=5),
        {2: [], 20: [], 21: [1]},
    ),
    "the first decode compiles": ("VllmForwardStuck", in_flight("0+60x9", prefill=1), {5: []}),
    "a crash that is scraped once": (
        "VllmCrash",
        [series("crashes_total", "_x20 1 stale", 1, kind="oom")],
        {19: [], 20: [1], 30: [1], 40: []},
    ),
    "a second failure in one process": (
        "VllmCrash",
        [series("crashes_total", "1x29 2x10", kind="nan")],
        {25: [], 31: [0]},
    ),
    "a missed scrape is no new failure": (
        "VllmCrash",
        [series("crashes_total", "1x19 stale 1x20", kind="nan")],
        {35: []},
    ),
    "a worker that has not attached": (
        "VllmProbeNotRecording",
        [series("not_recording", "_x5 1x9", reason="worker_not_attached")],
        {3: [], 6: [0]},
    ),
    "gone": (
        "VllmServerGone",
        [series("forward_in_flight_seconds", "0x9 stale"), down("a:8000"), down("other:80")],
        {10: [], 12: [""]},
    ),
    "late of two": ("VllmLateRank", ranks_waiting(0.02, 0.002), {5: [], 30: [1]}),
    "late of four": ("VllmLateRank", ranks_waiting(0.002, 0.011, 0.012, 0.01), {30: [0]}),
    **{
        f"{name} at {times} of the summary's limit": (alert, given, {30: [0] * (times > 1)})
        for times in (0.95, 1.05)
        for name, (alert, given) in at_the_summarys_limits(times).items()
    },
    "even waits": ("VllmLateRank", ranks_waiting(0.02, 0.018), {30: []}),
    "uneven waits that cost little": ("VllmLateRank", ranks_waiting(0.002, 0.0002), {30: []}),
    "hot": (
        "VllmGpuThrottled",
        [series("gpu_throttled", "0 1 0x7 1x30", uuid="GPU-0", reason="hw_thermal")],
        {9: [], 25: [0]},
    ),
    "all at the power cap": ("VllmGpuThrottled", power_capped(1700, 1650), {25: []}),
    "one far under its peers": ("VllmGpuThrottled", power_capped(1700, 1200), {25: [1]}),
    "one engine of eight far under its peers": (
        "VllmGpuThrottled",
        power_capped_engines(*[(1700, 55)] * 7, (1200, 58)),
        {25: [0]},
    ),
    "an idle engine is no peer": (
        "VllmGpuThrottled",
        power_capped_engines((1980, 1), (1450, 55), (1400, 55)),
        {25: []},
    ),
    "a lost GPU that is scraped once": (
        "VllmGpuLost",
        [
            series("gpu_lost", "_x5 1 stale", 1, uuid="GPU-1"),
            series("gpu_lost", "0x9", uuid="GPU-0"),
        ],
        {4: [], 5: [1], 15: [1], 25: []},
    ),
    "ecc": (
        "VllmGpuEccErrors",
        [
            series("gpu_ecc_errors_total", "9 9", 0, uuid="GPU-0", kind="corrected"),
            series("gpu_ecc_errors_total", "0 1", 1, uuid="GPU-1", kind="uncorrected"),
        ],
        {0: [], 1: [1]},
    ),
    "major": (
        "VllmPoorAllReduce",
        [series("all_reduce_status", "1", rank, status="MAJOR") for rank in (0, 1)],
        {0: [""]},
    ),
    "unknown": ("VllmPoorAllReduce", [series("all_reduce_status", "1", status="UNKNOWN")], {0: []}),
    "a first long hold": (
        "VllmEventLoopStalls",
        stalled("event_loop", "_x10 4x20"),
        {9: [], 11: [0], 20: []},
    ),
    "holds that add up": (
        "VllmEventLoopStalls",
        stalled("event_loop", "0.2+0.2x19 5+1x10"),
        {19: [], 28: [0]},
    ),
    "gc at start-up": ("VllmGcPauses", stalled("gc", "8x30"), dict.fromkeys(range(12), ())),
    "gc all the time": ("VllmGcPauses", stalled("gc", "1+1x30"), {20: [0]}),
    "dropping": (
        "VllmProbeDroppingData",
        [series("dropped_total", "_x5 7x24 9x5", what="records")],
        {4: [], 6: [0], 25: [], 31: [0]},
    ),
    "fault": (
        "VllmProbeFault",
        [series("errors_total", "_x5 1x30", feature="gpu")],
        {4: [], 6: [0], 25: []},
    ),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_alerts(scenario, tmp_path):
    alert, inputs, expected = SCENARIOS[scenario]
    query = f'count by (tp_rank) (ALERTS{{alertname="{alert}", alertstate="firing"}})'
    checks = [
        (minute, query, {"{}" if rank == "" else selector(tp_rank=rank): 1 for rank in ranks})
        for minute, ranks in expected.items()
    ]
    evaluate(tmp_path, inputs, checks)


def test_the_rules_are_valid_and_each_alert_is_seen_to_fire():
    promtool("check", "rules", ALERTS, FLEET)
    fired = {alert for alert, _, expected in SCENARIOS.values() if any(expected.values())}
    assert fired == {rule["alert"] for rule in RULES if "alert" in rule}


def test_queries_use_only_exported_metrics_and_their_labels():
    for query in [*QUERIES.values(), *(rule["expr"] for rule in RULES + FLEET_RULES)]:
        for name, matchers in re.findall(rf"{PREFIX}(\w+)(\{{.*?\}})?", query):
            metric = METRICS[re.sub("_(sum|count|bucket)$", "", name)]
            labels = set(re.findall(r"(\w+)[=!]", matchers))
            assert labels <= {"instance", *PROCESS_LABELS, *metric.labels}, query


def test_every_dashboard_query_runs_and_gives_nothing_without_data(tmp_path):
    evaluate(tmp_path, [], [(1, query, {}) for query in QUERIES.values()])


def test_the_dashboard_keeps_replicas_apart_and_does_not_sum_ranks(tmp_path):
    inputs = ranks_waiting(0.25, 0.25)
    for rank in (0, 1):
        inputs.append(series("tokens_total", "0+600x40", rank, phase="decode"))
        inputs.append(series("all_reduce_status", "1x40", rank, status="OK"))
        inputs.append(series("all_reduce_bus_bytes_per_second", "5x40", rank))
    group = selector(instance="a:8000", dp_rank=0, pp_rank=0, status="OK")
    inputs += delayed("queueing", 0.25)
    engine = partial(selector, instance="a:8000", dp_rank=0)
    expected = {
        "Time lost, by cause": {engine(cause="queueing"): 0.25},
        "Tokens computed per second": {engine(phase="decode"): 10},
        "Decode forward by region": {engine(region="tp.all_reduce"): 0.25},
        "Mean forward time by batch size": {engine(phase="decode", size="1-8"): 0.05},
        "Start-up all-reduce bus bandwidth": {group: 5},
    }
    evaluate(tmp_path, inputs, [(20, QUERIES[title, "A"], v) for title, v in expected.items()])


def replica(name, slowdown=1, small=600, large=600):
    """So many decode forwards a minute of two shapes, which usually take 125 and 250 ms."""
    shapes = (("8-9", small, 0.125), ("64-76", large, 0.25))
    return [
        series(metric, f"0+{amount}x40", instance=name, tokens=tokens, context="896-1919")
        for tokens, forwards, seconds in shapes
        for metric, amount in (
            ("decode_shape_forwards_total", forwards),
            ("decode_shape_seconds_total", forwards * seconds * slowdown),
            ("decode_shape_context_total", forwards * seconds * 80_000),
        )
    ]


@pytest.mark.parametrize(
    ("replicas", "percent", "firing"),
    [
        ([replica("a"), replica("b"), replica("c", 1.1)], {"a": 0, "b": 0, "c": 10}, ["c"]),
        ([replica("a"), replica("b"), replica("c", 1.05)], {"a": 0, "b": 0, "c": 5}, []),
        ([replica("a"), replica("b"), replica("c", 1, 0, 3000)], {"a": 0, "b": 0, "c": 0}, []),
        ([replica("a"), replica("b", 1.5)], {"a": -20, "b": 20}, []),
        ([replica("a", 1, 600, 0), replica("b", 2, 0, 600)], {}, []),
    ],
    ids=["an outlier", "a little slower", "only more traffic", "two replicas", "no common shape"],
)
def test_replicas_are_compared_on_batches_of_the_same_size(replicas, percent, firing, tmp_path):
    panel = QUERIES["Slower than its peers, on batches of the same size", "A"]
    alerts = 'count by (instance) (ALERTS{alertname="VllmReplicaOutlier", alertstate="firing"})'
    slowdowns = {selector(instance=name, dp_rank=0): value for name, value in percent.items()}
    checks = [
        (30, f"round(100 * {panel}) + 0", slowdowns),
        (10, alerts, {}),
        (30, alerts, {selector(instance=name): 1 for name in firing}),
    ]
    evaluate(tmp_path, [each for own in replicas for each in own], checks)


def scraped(replica):
    """The series of a made-up server that repeats one minute, as the probe counts it."""
    counters = Counters()
    for name, _, row in replica.rows(range(0, 20_000 * 900, 20_000)):
        if name == layout.RECORDS:
            count_automatic(counters, [row[0]], [row[1]], forward_seconds([row[1]]))
    return [
        series(name, f"0+{each['value']}x40", instance=replica.name, tokens=tokens, context=context)
        for each in counters.samples()
        if (name := each["name"]) in SHAPE_METRICS
        for tokens, context in [each["labels"]]
    ]


@pytest.mark.parametrize("slow", [None, "pod-0", "pod-3"])
def test_other_contexts_make_no_replica_an_outlier_and_hide_none(slow, tmp_path):
    inputs = []
    for number, context in enumerate((1300, 2000, 2700, 3600)):
        traffic = Traffic(context=context, longest=30_000)
        replica = Replica(f"pod-{number}", detail_every=10**6, traffic=lambda _, t=traffic: t)
        replica.slow = slower(None, 1.12 if replica.name == slow else 1)
        inputs += scraped(replica)
    alerts = 'count by (instance) (ALERTS{alertname="VllmReplicaOutlier", alertstate="firing"})'
    near = "count(abs(vllm_probe:like_shaped_slowdown:ratio10m) < 0.04)"
    firing = {selector(instance=slow): 1} if slow else {}
    evaluate(tmp_path, inputs, [(20, alerts, firing), (20, near, {"{}": 4 - len(firing)})])


def kustomize(folder, home, kinds=("StatefulSet", "RayCluster")):
    built = subprocess.check_output(
        ["kubectl", "kustomize", folder],
        env=os.environ | {"HOME": str(home), "KUBECONFIG": os.devnull},
    )
    (workload,) = [each["spec"] for each in yaml.safe_load_all(built) if each["kind"] in kinds]
    return workload


def test_the_liveness_probe_ends_a_hang_after_its_bundle_is_written(tmp_path):
    (container,) = kustomize(DEPLOY / "kubernetes", tmp_path)["template"]["spec"]["containers"]
    probe = container["livenessProbe"]
    assert probe["httpGet"]["path"] == "/health_generate"
    soonest_kill_s = probe["periodSeconds"] * (probe["failureThreshold"] - 1)
    assert soonest_kill_s > VARIABLES["BI100_PROFILE_HANG_SECONDS"].default


def test_the_ptrace_patch_gives_root_that_one_capability(tmp_path):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes")
    path = folder / "kustomization.yaml"
    path.write_text(re.sub("(?m)^# (patches:|  - path)", r"\1", path.read_text()))
    (container,) = kustomize(folder, tmp_path)["template"]["spec"]["containers"]
    assert container["securityContext"] == {
        "runAsNonRoot": False,
        "runAsUser": 0,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"], "add": ["SYS_PTRACE"]},
    }


def test_the_kubernetes_example_is_confined_and_keeps_its_files(tmp_path):
    workload = kustomize(DEPLOY / "kubernetes", tmp_path)
    pod = workload["template"]["spec"]
    (container,) = pod["containers"]
    assert pod["securityContext"]["runAsNonRoot"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    environ = {variable["name"]: variable["value"] for variable in container["env"]}
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    claims = {claim["metadata"]["name"] for claim in workload["volumeClaimTemplates"]}
    assert {mounts[environ["BI100_PROFILE_DIR"]], mounts[environ["HOME"]]} <= claims
    assert not claims & {volume["name"] for volume in pod["volumes"]}
    assert {"/tmp", "/dev/shm"} <= set(mounts)
    assert set(mounts.values()) == claims | {volume["name"] for volume in pod["volumes"]}


def pods(example, home):
    workload = kustomize(DEPLOY / example, home)
    if example == "kubernetes":
        return [workload["template"]["spec"]]
    return [
        g["template"]["spec"] for g in (workload["headGroupSpec"], *workload["workerGroupSpecs"])
    ]


@pytest.mark.parametrize("example", ["kubernetes", "kuberay"])
def test_every_container_requests_cpu_and_memory_and_is_never_throttled(example, tmp_path):
    for container in (each for pod in pods(example, tmp_path) for each in pod["containers"]):
        assert container["resources"]["requests"].keys() >= {"cpu", "memory"}
        assert "cpu" not in container["resources"].get("limits", {})


def test_rays_containers_have_probes_that_need_neither_wget_nor_vllm(tmp_path):
    for ray in (pod["containers"][0] for pod in pods("kuberay", tmp_path)):
        assert "startupProbe" not in ray
        for probe in (ray["livenessProbe"], ray["readinessProbe"]):
            # Ray's GCS and its agent. vLLM's port opens only after both pods have joined.
            assert (probe.get("httpGet") or probe["tcpSocket"])["port"] in (6379, 52365)


def test_the_kuberay_examples_bundles_outlive_its_pods(tmp_path):
    claim = kustomize(DEPLOY / "kuberay", tmp_path, ["PersistentVolumeClaim"])
    assert claim["accessModes"] == ["ReadWriteMany"]
    for pod in pods("kuberay", tmp_path):
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        assert volumes["probe"]["persistentVolumeClaim"] == {"claimName": "vllm-probe"}


def test_the_kuberay_example_scrapes_each_pod_where_the_probe_writes(tmp_path):
    cluster = kustomize(DEPLOY / "kuberay", tmp_path)
    head, worker = (g["template"] for g in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    environ = {each["name"]: each["value"] for each in head["spec"]["containers"][0]["env"]}
    assert {name for name in environ if name.startswith("BI100_")} <= set(VARIABLES)
    directory = environ["BI100_PROFILE_DIR"]
    for pod in (head, worker):
        containers = pod["spec"]["containers"]
        ports = [str(port["containerPort"]) for c in containers for port in c.get("ports", ())]
        assert pod["metadata"]["annotations"]["prometheus.io/port"] in ports
        for container in containers:
            assert container["image"] == "vllm-with-probe:latest"
            assert {m["mountPath"] for m in container["volumeMounts"]} == {directory, "/dev/shm"}
    sidecar = worker["spec"]["containers"][1]
    assert sidecar["command"][1:4] == ["serve-metrics", directory, "--port=9400"]
