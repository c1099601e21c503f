"""What a plugin's own runner gets wrong: boundaries, prefix hits, preemption and leftover state.

A check whose replies are right passes only if the server shows that the case occurred.
"""

from __future__ import annotations

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

from conformance_tests.server.checkpoints import CACHE_SLOTS, CHUNK, MAX_MODEL_LEN, WORD_IDS
from conformance_tests.server.client import Client, FindingError
from conformance_tests.server.replies import Replies
from conformance_tests.server.scoring import Reference

_BOUNDARIES: Final = (16, 32, 64, CHUNK, 2 * CHUNK, 4 * CHUNK)
"""The usual sizes of a block, and the ends of the first, second and fourth chunk."""
_CROWD: Final = 6
_PREFIX_HITS: Final = r"prefix_cache_hits_total"
_PREEMPTIONS: Final = r"preempt\w*_total"


def _prompt(name: str, length: int) -> list[int]:
    return random.Random(name).choices(WORD_IDS, k=length)


def _replies(client: Client, reference: Reference) -> Replies:
    replies = Replies(client, reference)
    if (client.max_model_len or MAX_MODEL_LEN) < MAX_MODEL_LEN:
        raise FindingError("skipped", f"it needs --max-model-len {MAX_MODEL_LEN} or more")
    return replies


def check_lengths(client: Client, reference: Reference, block_size: int | None) -> str:
    """Prompts and replies are right on each side of the boundaries of blocks and chunks."""
    replies = _replies(client, reference)
    boundaries = {*_BOUNDARIES, block_size or CHUNK}
    lengths = sorted({1, 2} | {at + side for at in boundaries for side in (-1, 0, 1)} - {0})
    for length in lengths:
        replies.check(_prompt(f"{length} long", length), 6, f"after a prompt of {length} tokens")
    return f"{len(lengths)} prompts of 1 to {lengths[-1]} tokens{replies.caveat}"


def check_prefix_hits(client: Client, reference: Reference) -> str:
    """A prompt that shares some or all of a cached one gets the reply that it would get alone."""
    replies, before = _replies(client, reference), client.counter(_PREFIX_HITS)
    first, own = _prompt("cached", 3 * CHUNK - 4), _prompt("own", CHUNK)
    said = replies.check(first, 12, "of the prompt that is to be cached").ids
    shared = 2 * CHUNK
    prompts = {
        "of a cached prompt, repeated": first,
        "of a prompt that is whole cached blocks": first[:shared],
        "one token after a cached prefix": first[:shared] + own[:1],
        "of a prompt that parts from a cached one after a block": first[:shared] + own[:9],
        "of a prompt that parts in a block's last token": first[: shared - 1] + own[:2],
        "of a prompt that parts inside a block": first[: shared + 5] + own[:3],
        "of a prompt that goes on from an earlier reply": first + said + own[:2],
        "of a second prompt that is to be cached": own,
        "of a prompt with cached blocks of 16 after other tokens": own[:16] + first[16:33],
        "of a prompt with cached blocks of 64 after other tokens": own[:64] + first[64:129],
        "of a prompt with cached blocks at other positions": first[CHUNK : shared + 1],
        "of the cached prompt, after all that shared it": first,
    }
    counts = [replies.check(prompt, 6, about).cached_tokens for about, prompt in prompts.items()]
    hits = client.rise(_PREFIX_HITS, before)
    if any(count is not None for count in counts):
        hits = sum(filter(None, counts))
    _require_evidence(hits, "a prefix hit", "cached_tokens", "turn prefix caching on")
    return f"{hits:,} prompt tokens came from the cache{replies.caveat}"


def check_preemption(client: Client, reference: Reference) -> str:
    """Requests that outgrow a small cache together are preempted, and go on as if they were not."""
    replies, before = _replies(client, reference), client.counter(_PREEMPTIONS)
    # They all start at once, since their prompts are short, and end at about twice the cache.
    prompts = [_prompt(f"crowd {number}", 30 + 7 * number) for number in range(_CROWD)]
    with ThreadPoolExecutor(_CROWD) as pool:
        crowd = [*pool.map(lambda prompt: replies.ask(prompt, 300), prompts)]
    for number, reply in enumerate(crowd, 1):
        replies.judge(reply, f"of request {number} of {_CROWD} that outgrew the cache")
    count = client.rise(_PREEMPTIONS, before)
    advice = f"serve it with a cache of {CACHE_SLOTS:,} slots"
    _require_evidence(count, "a preemption", "counter in /metrics", advice)
    return f"the server counted {count:,} preemptions{replies.caveat}"


def check_repeat(client: Client, reference: Reference) -> str:
    """A request gives the same reply after another: nothing stays in its slot or its blocks."""
    replies = _replies(client, reference)
    asked = _prompt("repeated", 11)  # Shorter than a block, so no prefix hit spares it.
    penalties = {"frequency_penalty": 2, "presence_penalty": 2, "repetition_penalty": 2}
    said = replies.check(asked, 40, "of a request, the first time").ids
    others: dict[str, tuple[list[int], dict[str, Any]]] = {
        "a longer one": (_prompt("longer", 2 * CHUNK + 3), {}),
        "a shorter one": (_prompt("shorter", 1), {}),
        "one with penalties": (asked + said, penalties),
        "one that samples": (asked, {"temperature": 2, "top_p": 1, "seed": 7}),
        "one with a stop string": (asked, {"stop": [" a", " b", " c"]}),
    }
    for other, (prompt, fields) in others.items():
        with contextlib.suppress(FindingError):  # The other request's own reply is not judged here.
            client.ask(prompt, chat=False, max_tokens=20, **fields)
        replies.check(asked, 40, f"of a request, repeated after {other}")
    return f"repeated after {len(others)} other requests{replies.caveat}"


def _require_evidence(count: int | None, event: str, source: str, advice: str) -> None:
    if count is None:
        doubt = f"it could not tell whether {event} happened: the server gives no {source}"
        raise FindingError("skipped", f"every reply was right, but {doubt}")
    if not count:
        raise FindingError(
            "skipped", f"every reply was right, but {event} never happened; {advice}"
        )
