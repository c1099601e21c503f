"""`python -m tests.surface` adds what is new to the snapshot. It refuses to record a break."""

import json
import sys

from tests.surface.facts import SNAPSHOT, breaks, current

now = current()
if found := breaks(json.loads(SNAPSHOT.read_text()), now):
    sys.exit("\n".join(found))
lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in now.items())
SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
