"""Traffic that uses vLLM's features well or badly, and what a server needs for it."""

import base64
import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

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


def scoring(server, requests=4, prompt_tokens=600, headers=(), **options):
    """A client that has long prompts scored. Returns what waits for its replies."""
    body = {"model": server.model, "max_tokens": 1, **options}

    def send(request):
        server.request("/v1/completions", body | {"prompt": request.prompt}, **dict(headers))

    pool = ThreadPoolExecutor(1)
    # After the second that a case waits.
    pool.submit(time.sleep, 1.2)
    done = pool.map(send, user(uuid.uuid4(), requests, prompt_tokens, 1))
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


EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def queries_beside_bulk(server, bulk_requests=3, **bulk_options):
    """One client embeds 128 texts at a time, and another single queries. Returns their replies."""

    def embed(texts, **options):
        began_s, body = time.perf_counter(), {"model": server.model, "input": texts, **options}
        response = json.loads(server.request("/v1/embeddings", body))
        return response["id"], 1000 * (time.perf_counter() - began_s)

    def bulk():
        batches = ([text((n, each), 60) for each in range(128)] for n in range(bulk_requests))
        return [embed(texts, **bulk_options) for texts in batches]

    with ThreadPoolExecutor(1) as pool:
        in_bulk, queries = pool.submit(bulk), []
        while len(queries) < 10 * (not bulk_requests) or not in_bulk.done():
            time.sleep(0.05)
            queries.append(embed(text(len(queries), 8)))
    return queries, in_bulk.result()


# SmolVLM with random weights and few layers, and one tile for each image.
_FEW_LAYERS = {name: {"num_hidden_layers": 2} for name in ("text_config", "vision_config")}
VISION = (
    "HuggingFaceTB/SmolVLM-256M-Instruct", "--load-format", "dummy",
    "--hf-overrides", json.dumps(_FEW_LAYERS),
    "--mm-processor-kwargs", json.dumps({"do_image_splitting": False}),
)  # fmt: skip


def with_images(server, users=1, requests=4, images=1, side=64, tokens=1):
    """Clients that send noise, in the PPM format. Returns what waits for their replies."""

    def image():
        data = f"P6 {side} {side} 255\n".encode() + random.randbytes(3 * side * side)
        url = f"data:image/x-portable-pixmap;base64,{base64.b64encode(data).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def send(_):
        # After the second that a case waits.
        time.sleep(1.2)
        for _ in range(requests):
            content = [{"type": "text", "text": "Look"}, *(image() for _ in range(images))]
            body = {"model": server.model, "messages": [{"role": "user", "content": content}]}
            server.request("/v1/chat/completions", body | {"max_tokens": tokens})

    pool = ThreadPoolExecutor(users)
    done = pool.map(send, range(users))
    pool.shutdown(wait=False)
    return lambda: list(done)


CONNECTOR = (
    "--kv-transfer-config",
    json.dumps(
        {
            "kv_connector": "SlowConnector",
            "kv_connector_module_path": "tests.serving.planted.slow_connector",
            "kv_role": "kv_both",
        }
    ),
)
