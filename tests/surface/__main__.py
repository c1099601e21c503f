"""`python -m tests.surface` records what the user docs show. It refuses to record a break.

With `--accept-breaks` it does, once CHANGELOG.md gives the upgrade step for each.
"""

import json
import sys

from tests.surface.facts import breaks, current, documented
from tools.documented import SNAPSHOT

now, recorded = current(), json.loads(SNAPSHOT.read_text())
if (found := breaks(recorded, now)) and sys.argv[1:] != ["--accept-breaks"]:
    sys.exit("\n".join(found))
shown = documented(now)
# What a page once showed stays promised.
kept = {
    name: [fact for fact in facts if fact in (*shown.get(name, ()), *recorded.get(name, ()))]
    for name, facts in now.items()
    if name in shown or name in recorded
}
lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in kept.items())
SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
