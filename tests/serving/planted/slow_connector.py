"""A KV connector that moves nothing, and takes as long as a request's `kv_transfer_params` say.

`fetch_s` is a decode node's wait for the prompt's cache, `block_s` the same inside a step, and
`hold_s` the time for which a prefill node keeps the cache for another.
"""

import time
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


@dataclass
class Transfers(KVConnectorMetadata):
    # By kind, each request's seconds.
    seconds: dict = field(default_factory=lambda: {"fetch_s": {}, "block_s": {}, "hold_s": {}})


class SlowConnector(KVConnectorBase_V1):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.new, self.due_s = Transfers(), {"fetch_s": {}, "hold_s": {}}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        asked = request.kv_transfer_params or {}
        if asked.keys() & {"fetch_s", "block_s"}:
            tokens = request.num_prompt_tokens - 1 - num_computed_tokens
            return tokens, tokens > 0 and "fetch_s" in asked
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        for kind in ("fetch_s", "block_s"):
            if num_external_tokens and kind in request.kv_transfer_params:
                self.new.seconds[kind][request.request_id] = request.kv_transfer_params[kind]

    def request_finished(self, request, block_ids):
        if seconds := (request.kv_transfer_params or {}).get("hold_s"):
            self.new.seconds["hold_s"][request.request_id] = seconds
        return bool(seconds), None

    def build_connector_meta(self, scheduler_output):
        new, self.new = self.new, Transfers()
        return new

    def start_load_kv(self, forward_context, **kwargs):
        seconds = self._get_connector_metadata().seconds
        time.sleep(sum(seconds["block_s"].values()))
        for kind, due_s in self.due_s.items():
            due_s |= {key: time.monotonic() + s for key, s in seconds[kind].items()}

    def get_finished(self, finished_req_ids):
        done = {}
        for kind, due_s in self.due_s.items():
            done[kind] = {key for key, at_s in due_s.items() if at_s <= time.monotonic()}
            self.due_s[kind] = {key: at_s for key, at_s in due_s.items() if key not in done[kind]}
        return done["hold_s"], done["fetch_s"]

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        pass
