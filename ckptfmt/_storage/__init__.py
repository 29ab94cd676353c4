"""Moving bytes to and from files, and what a format is handed in order to do so."""

import sys

# Saves rest on POSIX's locks and renames.
if sys.platform == "win32":
    raise ImportError("ckptfmt does not support Windows; run it under WSL")
