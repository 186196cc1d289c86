"""`vllm-probe why`."""

from typing import Annotated

import msgspec
import typer

from vllm_probe.cli import console


def why(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="A launch folder, or the directory above it."),
    ],
    request: Annotated[
        str | None, typer.Option(metavar="ID", help="The response's id, or its X-Request-Id.")
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="The requests in flight then: 07:00:03 (UTC), or with a date."
        ),
    ] = None,
    as_json: console.AsJson = False,
) -> None:
    """Where one request's time went, or that of the requests in flight at a moment."""
    from vllm_probe.analysis.read.database import open_database
    from vllm_probe.analysis.read.errors import InputError, NotHeldError
    from vllm_probe.analysis.render.why import show
    from vllm_probe.analysis.why import explain_requests
    from vllm_probe.analysis.why.coarse import explain_pruned_moment
    from vllm_probe.analysis.why.search import find_moment, find_request

    notes: list[str] = []
    with console.input_errors():
        if (request is None) == (at is None):
            raise InputError("Give either --request ID or --at TIME.")
        try:
            found = (
                find_request(paths, str(request)) if at is None else find_moment(paths, at, notes)
            )
            with open_database() as database:
                result = explain_requests(database, found, notes)
        except NotHeldError:
            if at is None or not (coarse := explain_pruned_moment(paths, at)):
                raise
            result = coarse
    if as_json:
        console.print_json(msgspec.to_builtins(result))
    else:
        show(result)
