"""Drafts take more time than the tokens that are accepted of them save."""

from itertools import accumulate

from vllm_probe.causes.cause import Advice, Cause, Explanation
from vllm_probe.causes.finding import Change
from vllm_probe.causes.flags import Flags
from vllm_probe.formats.releases import release_of
from vllm_probe.formats.totals import Totals
from vllm_probe.ledger.added import BATCH_SIZES
from vllm_probe.ledger.evidence import ACCEPTED, DRAFTED
from vllm_probe.wording import counted, listed

# The number of drafts is changed only for a gain of this much. Where they lose time, fewer must
# promise the second gain, since some of their cost does not shrink with their number.
_WORTH_TIMES, _WORTH_KEEPING_TIMES = 1.05, 1.15
# Where the drafts' cost is not known: the acceptance that is poor, that of a position worth
# keeping, and the accepted tokens a draft that are worth any drafting.
_POOR_SHARE, _USEFUL_SHARE, _LEAST_GAIN = 0.3, 0.1, 0.2
_LEAST_DRAFTS = 50
_POSITIONS_SHOWN = 5
_DRAFTS_BY_BATCH = (0, 32)
_PRICE = "requests whose drafts were accepted lose that gain"


def explain(totals: Totals, flags: Flags) -> Explanation:
    if CAUSE.kind in totals.unseen:
        return _explain_acceptance(totals, flags)
    text = "Drafts cost more time than their accepted tokens save."
    best, now = best_drafts(totals), flags.speculative_num_speculative_tokens
    speeds = _speeds(totals)
    if best is None or best == now:
        advice = Advice(
            "Drafts pay at some times. Serve the other traffic on a replica without them."
        )
        if release_of(flags.vllm_version) >= _DRAFTS_BY_BATCH and len(speeds) > 1:
            advice = Advice(
                "Set `num_speculative_tokens_per_batch_size` in --speculative-config, with no "
                "drafts at the batch sizes where they are slower."
            )
    elif best:
        change = Change("--speculative-config.num_speculative_tokens", now, best, _PRICE)
        advice = Advice.to_try("as later drafts are seldom accepted", change)
    else:
        change = Change("--speculative-config", True, False, _PRICE)
        advice = Advice.to_try("as no number of drafts would pay", change)
    return Explanation(text, advice, [(None, each) for each in _evidence(totals)])


def note(totals: Totals, flags: Flags) -> str | None:
    if (best := best_drafts(totals)) is None:
        return _acceptance(totals, flags)
    number = f"{counted(best, 'draft token')} would be" if best else "No drafts would be"
    return " ".join([*_evidence(totals), f"{number} about the best."])


def _acceptance(totals: Totals, flags: Flags) -> str | None:
    """vLLM's own statistics have this, and nothing of what drafts cost."""
    if (share := totals.ratio("accepted_tokens", "drafted_tokens")) is None:
        return None
    text = f"{share:.1%} of {totals.counts['drafted_tokens']:,.0f} draft tokens were accepted."
    if not any(shares := _by_position(totals)):
        return text
    shown = min(_POSITIONS_SHOWN, flags.speculative_num_speculative_tokens or _POSITIONS_SHOWN)
    return f"{text} From the first position on: {', '.join(f'{s:.0%}' for s in shares[:shown])}."


def _by_position(totals: Totals) -> list[float]:
    return [totals.ratio(name, "drafting_streams") or 0 for name in ACCEPTED]


def _useful_drafts(totals: Totals) -> int:
    shares = _by_position(totals)
    return sum(s >= _USEFUL_SHARE for s in shares) if sum(shares) >= _LEAST_GAIN else 0


def _are_wasted(totals: Totals) -> bool:
    """Most positions are seldom accepted, and drafts are a real part of the work."""
    counts, length = totals.counts, totals.ratio("drafted_tokens", "drafting_streams") or 0
    return (
        counts.get("drafting_streams", 0) >= _LEAST_DRAFTS
        and counts.get("drafted_tokens", 0) >= counts.get("output_tokens", 0) / 2
        and (totals.ratio("accepted_tokens", "drafted_tokens") or 0) < _POOR_SHARE
        and (any(_by_position(totals)) or not counts.get("accepted_tokens"))
        and _useful_drafts(totals) <= length / 2
    )


def _explain_acceptance(totals: Totals, flags: Flags) -> Explanation:
    if best := _useful_drafts(totals):
        now = flags.speculative_num_speculative_tokens
        change = Change("--speculative-config.num_speculative_tokens", now, best, _PRICE)
        advice = Advice.to_try("as later drafts are seldom accepted", change)
    else:
        change = Change("--speculative-config", True, False, _PRICE)
        advice = Advice.to_try("as hardly a draft is accepted", change)
    return Explanation(f"Only {_acceptance(totals, flags)}", advice, (), "Most drafts are wasted.")


def best_drafts(totals: Totals) -> int | None:
    """The number with the most tokens in a given time, if each draft takes an equal part of it."""
    counts = totals.counts
    streams, plain_s = counts.get("drafting_streams", 0), counts.get("drafting_plain_s", 0)
    drafted = [counts[name] for name in DRAFTED if counts.get(name, 0) > 0]
    if min(streams, plain_s, len(drafted)) <= 0:
        return None
    spent_s = sum(counts.get(f"drafting_spent_s_{size}", 0) for size in BATCH_SIZES)
    a_draft = max(0, spent_s / plain_s - 1) / sum(drafted)
    accepted = accumulate(counts.get(name, 0) for name in ACCEPTED)
    speeds = [
        (1 + tokens / streams) / (1 + a_draft * drafts)
        for drafts, tokens in zip(accumulate(drafted), accepted, strict=False)
    ]
    if speeds[-1] < 1 and max(speeds) < _WORTH_KEEPING_TIMES:
        return 0
    return len(speeds) if _WORTH_TIMES * speeds[-1] > max(speeds) else 1 + speeds.index(max(speeds))


def _speeds(totals: Totals) -> dict[str, float]:
    """By batch size, the speed of decoding as a multiple of that without drafts."""
    pairs = (
        (s, totals.ratio(f"drafting_worth_s_{s}", f"drafting_spent_s_{s}")) for s in BATCH_SIZES
    )
    return {size: speed for size, speed in pairs if speed}


def _evidence(totals: Totals) -> list[str]:
    speeds = [f"{speed:.2f} times in batches of {size}" for size, speed in _speeds(totals).items()]
    shares = (
        totals.ratio(*pair) for pair in zip(ACCEPTED[:_POSITIONS_SHOWN], DRAFTED, strict=False)
    )
    accepted = ", ".join(f"{share:.0%}" for share in shares if share is not None)
    sentences = [
        f"The speed with drafts, against an estimate without them: {listed(speeds)}.",
        f"Drafts accepted, from the first position on: {accepted}.",
    ]
    return sentences if speeds else []


CAUSE = Cause(
    kind="speculation",
    headline="Speculative decoding makes tokens slower.",
    name="drafts that did not pay",
    share=0.1,
    explain=explain,
    alert="VllmDraftsDoNotPay",
    meaning="Drafting and verifying took longer than the accepted tokens saved",
    cure="Draft fewer tokens, or none",
    note=note,
    needs_hook=True,
    without_cost=_are_wasted,
)
