"""Keeps a template's pages shared with its workers.

Merely using an object changes its reference count, and so makes a private copy of its page. The count of an
immortal object never changes. Python has no call that makes an object so, and we write the count ourselves. So this
acts only on the version of Python that the packages carry, and that their tests run on.
"""

import ctypes
import gc
import sys
from types import CodeType

VERSION = (3, 13)


def make_all_immortal() -> None:
    """No object that exists now is ever freed, so none of them may count on that to close a file."""
    immortal = sys.getrefcount(None)
    if sys.version_info[:2] != VERSION or sys.abiflags or sys.maxsize < 1 << 32:
        return
    gc.unfreeze()
    pending = gc.get_objects()
    while pending:
        if sys.getrefcount(found := pending.pop()) < immortal:
            pending += gc.get_referents(found)
            if type(found) is CodeType:  # the collector is not told of these parts
                pending += (found.co_consts, found.co_names, found.co_name, found.co_qualname)
            elif type(found) is dict:
                pending += found
            ctypes.c_ssize_t.from_address(id(found)).value = immortal
