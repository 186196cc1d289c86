"""The `vllm-probe` command."""

import typer

app = typer.Typer(
    help="A profiler and flight recorder for vLLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    app()
