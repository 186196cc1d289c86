"""Only what is known to be harmless is kept, of variables, flags and an exception's message."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_probe.crash import build_crash_bundle
from vllm_probe.redact.harmless import harmless_argv, harmless_values
from vllm_probe.redact.messages import describe_error, safe_message, safe_text
from vllm_probe.redact.redactor import redact_value


@pytest.mark.parametrize(
    ("name", "value", "kept"),
    [
        ("VLLM_KEYS", "alpha,beta", False),
        ("VLLM_TOKENS", "471108154711", False),
        ("VLLM_SLACK_WEBHOOK", "https://hooks.example.com/T0/B0/xyz", False),
        ("NCCL_ANY_NEW_THING", "sesame", False),
        ("NCCL_ANY_NEW_THING", "1", True),
        ("NCCL_SOCKET_IFNAME", "eth0", True),
        ("CUDA_VISIBLE_DEVICES", "0,1", True),
        ("VLLM_RPC_TIMEOUT", "100000", True),
        ("VLLM_ATTENTION_BACKEND", "FLASHINFER", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", True),
    ],
)
def test_a_variable_in_a_bundle(monkeypatch, name, value, kept):
    monkeypatch.setenv(name, value)
    saved = build_crash_bundle(error="")["environment"]["env"]
    assert saved[name] == (value if kept else "<redacted>")


def test_a_command_line():
    given_and_kept = [
        *((word, word) for word in ("vllm", "serve", "org/model", "-tp", "2", "--chat-template")),
        ("You work for {{ a bank }}", "<redacted>"),
        ("--max-model-len=32768", "--max-model-len=32768"),
        ("--new-flag=sesame", "--new-flag=<redacted>"),
        *((word, word) for word in ("--kv-cache-dtype", "fp8", "--speculative-config")),
        ('{"method": "ngram", "note": "hello"}', '{"method": "ngram", "note": "<redacted>"}'),
        ("--api-key", "--api-key"),
        ("123", "<redacted>"),
    ]
    argv, kept = map(list, zip(*given_and_kept, strict=True))
    assert harmless_argv(argv) == kept
    assert harmless_argv(["ask.py", "What is my balance?"]) == ["ask.py", "<redacted>"]


def test_flags():
    flags = {"dtype": "bfloat16", "compilation.mode": "NONE", "max_model_len": 32768, "x": True}
    assert harmless_values(flags | {"greeting": "Hi"}) == flags | {"greeting": "<redacted>"}


@pytest.mark.parametrize("own", ["a@example.com", "x:4711:alice", "order-4711"])
@pytest.mark.parametrize("form", ["cmpl-{}", "chatcmpl-{}-0", "embd-{}", "request {}"])
def test_a_request_id_of_any_characters(form, own):
    left = redact_value(f"aborted {form.format(own)}, twice")
    assert left in ("aborted <redacted>, twice", "aborted request <redacted>, twice")


def raised(call, *args):
    with pytest.raises(Exception) as caught:
        call(*args)
    return caught.value


def refuse(text):
    raise ValueError(f"the stop string {text} is not allowed here")


@pytest.mark.parametrize(
    ("call", "kept"),
    [
        (refuse, "the stop string <redacted> is not allowed here"),
        (lambda text: {}[text], "<redacted>"),
        (lambda text: {}["hidden_states"], "'hidden_states'"),
        (lambda text: int(text), "invalid literal for int() with base 10: <redacted>"),
        (lambda text: None.shape, "'NoneType' object has no attribute 'shape'"),
        (lambda text: getattr(None, text), "'NoneType' object has no attribute <redacted>"),
        (lambda text: open(text).close(), "[Errno 2] No such file or directory: <redacted>"),
        (
            lambda text: torch.ones(5)[4711],
            "<redacted> is out of bounds for dimension 0 with size 5",
        ),
    ],
)
def test_a_message_keeps_only_the_codes_own_words(call, kept):
    assert safe_message(raised(call, "private")) == kept


def test_code_that_a_request_supplied_is_not_trusted():
    template = compile("raise ValueError('a private sentence')", "<template>", "exec")
    assert describe_error(raised(exec, template)) == "ValueError: <redacted> (at <template>:1)"


def test_torchs_account_of_its_memory_is_kept_whole():
    text = (
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB "
        "of which 512.00 MiB is free. Process 7 has 78.60 GiB memory in use. Of the allocated "
        "memory 70.10 GiB is allocated by PyTorch, and 1.20 GiB is reserved by PyTorch but "
        "unallocated."
    )
    assert safe_text(text) == text


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(min_size=1), st.sampled_from([str, repr, json.dumps]))
def test_what_is_kept_does_not_depend_on_the_quoted_text(text, spell):
    error = raised(refuse, spell(f"x{text}x"))
    assert safe_message(error) == "the stop string <redacted> is not allowed here"
