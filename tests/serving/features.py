"""Traffic that uses vLLM's features well or badly, and what a server needs for it."""

import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from scripts.demo_client import Request, user
from tests.serving.server import TINY_MODELS

ADAPTERS = [f"adapter-{number}" for number in range(6)]
SCHEMA_WORD = "plantedproperty"
_WORDS = "river stone market winter engine garden letter window silver thunder candle forest"
TOP_P = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.1}


def chats(seed, users=3, requests=2, tokens=40, **options):
    own = (user((seed, n), requests, 12, tokens + 3 * n, pause_s=n / 50) for n in range(users))
    return asking(own, **options)


def asking(users, **options):
    return [[replace(each, options=each.options | options) for each in own] for own in users]


def text(seed, words):
    return " ".join(random.Random(repr(seed)).choices(_WORDS.split(), k=words))


def questions(seed, before=str, after=str, prefixes=1, requests=8, words=1500):
    """Each begins with one of some long texts. `before` and `after` make what surrounds that."""
    texts = [text((seed, number), words) for number in range(prefixes)]
    prompts = (f"{before()}{texts[n % prefixes]} {after()}Question {n}?" for n in range(requests))
    return [[Request(prompt, 4) for prompt in prompts]]


def scoring(server, requests=4, **options):
    """A client that has long prompts scored. vLLM does not stream prompt logprobs."""
    pool = ThreadPoolExecutor(1)
    # After the second that a case waits.
    pool.submit(time.sleep, 1.2)
    prompts = (each.prompt for each in user(uuid.uuid4(), requests, 600, 1))
    done = pool.map(partial(server.complete, tokens=1, **options), prompts)
    pool.shutdown(wait=False)
    return lambda: list(done)


def timestamp():
    return f"Time {uuid.uuid4().int % 10**10}. "


def schema(seed):
    draw = random.Random(repr(seed))
    fields = {
        f"{SCHEMA_WORD}_{seed}_{number}": {"type": "string", "maxLength": draw.randint(20, 120)}
        for number in range(8)
    }
    return {"type": "object", "properties": fields, "required": list(fields)}


def with_schemas(users, seed=uuid.uuid4):
    return [
        [replace(each, options={"structured_outputs": {"json": schema(seed())}}) for each in own]
        for own in users
    ]


def with_adapters(users, adapters=ADAPTERS):
    return [asking([own], model=adapters[n % len(adapters)])[0] for n, own in enumerate(users)]


def lora_flags(folder):
    """Write the adapters, in the safetensors format: a header's length, the header, the data."""
    config, rank, header, data = TINY_MODELS["dense"], 8, {}, b""
    for layer in range(config["num_hidden_layers"]):
        for name, shape in (("A", [rank, 256]), ("B", [256, rank])):
            values = torch.full(shape, 0.01).numpy().tobytes()
            key = f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{name}.weight"
            offsets = [len(data), len(data) + len(values)]
            header[key], data = (
                {"dtype": "F32", "shape": shape, "data_offsets": offsets},
                data + values,
            )
    encoded = json.dumps(header).encode()
    (path := folder / "adapter").mkdir(parents=True, exist_ok=True)
    (path / "adapter_model.safetensors").write_bytes(
        len(encoded).to_bytes(8, "little") + encoded + data
    )
    peft = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj"], "peft_type": "LORA"}
    (path / "adapter_config.json").write_text(json.dumps(peft))
    return "--enable-lora", "--lora-modules", *(f"{name}={path}" for name in ADAPTERS)


CONNECTOR = (
    "--kv-transfer-config",
    json.dumps(
        {
            "kv_connector": "SlowConnector",
            "kv_connector_module_path": "slow_connector",
            "kv_role": "kv_both",
        }
    ),
)
