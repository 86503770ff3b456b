"""The help desk: here, a file in the workspace."""

import os
from pathlib import Path

print(Path(os.environ["SKILLPURSE_WORKSPACE"], "tickets.json").read_text())
