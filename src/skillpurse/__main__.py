import os
import sys

# `python -m` puts the working folder first, and the host would then import modules that its agent had written.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from skillpurse.cli.main import entry

raise SystemExit(entry())
