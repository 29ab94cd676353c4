"""The old home of `_reset.undo`."""

from ckptfmt._reset.undo import Undo as Undo
from ckptfmt._reset.undo import refusing as refusing
