"""The foreign formats, and what a plug-in needs in order to add one.

A plug-in names a `Format` in the entry point group "ckptfmt.formats". Of `Source` and `Output`,
only the members that their docstrings list as public are so.
"""

from ckptfmt._storage.format import Format
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source

__all__ = ["Format", "Output", "Source"]
