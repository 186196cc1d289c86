"""What the probe adds to a loaded model: its regions, graph timing, estimates and NaN check."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from vllm_probe.adapters import table
from vllm_probe.adapters.estimates import estimator
from vllm_probe.adapters.features import time_features
from vllm_probe.adapters.model_calls import time_model_calls
from vllm_probe.adapters.patches import PATCHES
from vllm_probe.adapters.regions import ModelRegions
from vllm_probe.adapters.startup import manual
from vllm_probe.adapters.v1_steps import has_sampling_half
from vllm_probe.adapters.vendor import is_v0
from vllm_probe.adapters.visibility import Configuration, visibility
from vllm_probe.agent.agent import Agent
from vllm_probe.agent.recorder import Recorder
from vllm_probe.crash.nan import NanCheck
from vllm_probe.formats.names import LINEAR_ATTENTION
from vllm_probe.timing import graphs
from vllm_probe.timing.clocks import CudaClock
from vllm_probe.timing.layers import LayerWrappers
from vllm_probe.timing.profiler import Annotation
from vllm_probe.timing.structure import Target

_LAST_PHASES = ("compile_or_warm_up_model", "initialize_cache")


class ModelWatch:
    """Only the worker refers to this, so the model's wrappers are freed with the worker."""

    def __init__(self, worker: Any, agent: Agent, recorder: Recorder) -> None:
        self._worker = weakref.proxy(worker)
        self._agent = agent
        self._features = agent.features
        self._settings = agent.settings
        self._recorder = recorder
        self._regions: ModelRegions | None = None
        self._timed: set[str] = set()
        self._layers: LayerWrappers | None = None
        self._at_capture: LayerWrappers | None = None
        self._annotations: LayerWrappers | None = None
        self._announced = False

    def after(self, phase: str) -> None:
        """Each start-up phase may add to the ways in which the model is called."""
        runner = self._worker.model_runner
        if getattr(runner, "model", None) is None:
            return
        features = self._features
        if self._settings.auto:
            with features.model:
                time_model_calls(runner, self._recorder.steps)
        if phase == "load_model":
            features.layers.run(partial(self._find_regions, runner))
            features.estimates.run(self._prepare_estimates)
            features.nan_check.run(partial(self._check_for_nans, runner))
        # Where both phases exist, the second is the last.
        last = next((name for name in _LAST_PHASES if hasattr(self._worker, name)), None)
        if self._regions and self._regions.end_survey(must=phase == last):
            features.layers.run(partial(self._time_regions, self._regions))
        if phase == last and not self._announced:
            self._announced = True
            features.manifest.run(self._announce)
            if self._settings.auto and not is_v0():
                features.added.run(partial(time_features, self._worker, self._recorder.steps))

    @contextmanager
    def starting_up(self) -> Iterator[None]:
        """vLLM compiles the model during start-up, and later captures its graphs."""
        with ExitStack() as undo:
            if self._regions:
                with self._features.marks:
                    undo.enter_context(self._regions.surveying())
            if wrappers := self._at_capture:
                undo.callback(wrappers.remove)
                with self._features.graphs:
                    wrappers.install()
            yield

    def _find_regions(self, runner: Any) -> None:
        self._regions = ModelRegions(runner, _model(runner), self._features.marks.fail)
        if not self._regions.awaits_survey:
            self._time_regions(self._regions)

    def _time_regions(self, regions: ModelRegions) -> None:
        settings, capture = self._settings, self._features.capture
        with capture:
            self._annotations = regions.wrappers(
                {target.name for target in regions.timeable},
                lambda target: Annotation(target.name, capture.fail),
            )
            self._recorder.captures.host.annotations = weakref.ref(self._annotations)
        if not (settings.auto and settings.detail_every):
            return
        # A layer's alias needs its region timed, and that in every layer, or the count is wrong.
        self._timed = {s.name for s in regions.timeable if settings.keeps(s.name) or self._alias(s)}
        # Their one mark does not wait for the device, as `sync` mode would need.
        ends = set(filter(settings.keeps, regions.ends if settings.mode == "event" else ()))
        self._timed |= ends
        self._layers = regions.wrappers(
            self._timed,
            lambda target: manual().unfiltered_timer(target.name, self._alias(target)),
            ends,
        )
        self._recorder.steps.time_layers(self._layers)
        if settings.graphs:
            with self._features.graphs:
                self._time_graphs(regions)

    def _alias(self, target: Target) -> str | None:
        if not self._settings.per_layer or target.layer is None:
            return None
        alias = f"L{target.layer}.{target.name.partition('.')[2]}"
        return alias if self._settings.keeps(alias) or self._settings.keeps(target.name) else None

    def _time_graphs(self, regions: ModelRegions) -> None:
        import torch

        recorder, clock = self._recorder, self._recorder.steps.clock
        try:
            if not isinstance(clock, CudaClock):
                raise graphs.Unsupported("it needs a CUDA device and event mode")
            if recorder.graphs is None:
                scratch = torch.zeros(1, device=torch.device("cuda", clock.device))
                cost_ms = graphs.measure_node_cost_ms(clock.cuda, clock.device, scratch.neg)
                time_graphs(recorder, clock.cuda, cost_ms)
        except graphs.Unsupported as why:
            self._agent.log.warning(f"BI100_PROFILE_GRAPHS is off here: {why}")
            return
        timing = recorder.graphs
        assert timing is not None
        timing.choose_among([target for target in regions.timeable if target.name in self._timed])
        self._at_capture = regions.wrappers(
            self._timed, lambda target: graphs.GraphRegion(timing, target, self._alias(target))
        )

    def _prepare_estimates(self) -> None:
        # vLLM would count a linear-attention layer as one of full attention.
        config = getattr(self._worker, "vllm_config", None)
        hybrid = self._regions is not None and LINEAR_ATTENTION in self._regions.names
        self._recorder.estimate_work = None if hybrid or config is None else estimator(config)

    def _check_for_nans(self, runner: Any) -> None:
        if not self._settings.nan_check:
            return
        if not self._worker.model_config.enforce_eager:
            self._agent.log.warning("BI100_PROFILE_NAN_CHECK is off: it needs --enforce-eager.")
            return
        # The model's hooks keep it alive.
        check = NanCheck(_model(runner))
        check.install()
        self._recorder.check_for_nans(check)

    def _announce(self) -> None:
        if self._worker.local_rank != 0:
            return
        regions = self._regions
        seen = visibility(
            Configuration(
                compiled=bool(regions and regions.compiled),
                graphs=self._graph_mode(),
                graph_timing=self._at_capture is not None,
                regions=regions.names if regions else set(),
                timed=self._timed,
                obstacle=regions.obstacle if regions else None,
                sampling_half=has_sampling_half(self._worker),
            ),
            self._settings,
        )
        self._agent.log.info(seen.describe())
        clock, gpu = self._recorder.device_clock, (None, None)
        if isinstance(clock, CudaClock):
            memory = clock.cuda.get_device_properties(clock.device).total_memory
            gpu = clock.cuda.get_device_name(clock.device), memory
        self._agent.folder.put(
            self._features.manifest, partial(self._agent.manifest.add_visibility, seen, *gpu)
        )

    def _graph_mode(self) -> str:
        worker = self._worker
        if (
            not isinstance(self._recorder.device_clock, CudaClock)
            or worker.model_config.enforce_eager
        ):
            return "none"
        # V0 has no such setting, and captures whole decode steps.
        config = getattr(worker, "compilation_config", None)
        mode = getattr(getattr(config, "cudagraph_mode", None), "name", "FULL")
        return "full" if "FULL" in mode else mode.lower()


def time_graphs(recorder: Recorder, cuda: Any, node_cost_ms: float) -> None:
    """Call it before any graph is captured."""
    gate, fail = recorder.steps.gate, recorder.features.graphs.fail
    timing = graphs.GraphTiming(cuda, gate, node_cost_ms, fail, recorder.count_overwritten_replay)
    with PATCHES.all_or_none():
        PATCHES.apply(table.REPLAY_GRAPH, timing.wrap_replay, cuda.CUDAGraph)
        PATCHES.apply(table.RESET_GRAPH, timing.wrap_reset, cuda.CUDAGraph)
    recorder.graphs = timing


def _model(runner: Any) -> Any:
    return runner.get_model() if hasattr(runner, "get_model") else runner.model
