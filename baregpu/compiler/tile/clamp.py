"""An index held within bounds, so that an access near an edge needs no mask."""

from baregpu.compiler.index import Dim, lower, upper
from baregpu.compiler.tile.expr import Computed, index_value
from baregpu.compiler.tile.maths.floats import at_least, at_most
from baregpu.core.dtypes import int32, int64


def clamped(index: Dim, limit: Dim) -> Dim:
    """The nearest number from 0 to `limit`. It stays affine if the bounds allow."""
    if lower(index) >= 0 and upper(index - limit) <= 0:
        return index
    if lower(index - limit) >= 0 or upper(index) <= 0:
        return 0 if upper(index) <= 0 else limit
    small = max(-lower(index), upper(index), upper(limit)) < 1 << 31
    value = at_most(*(index_value(each, int32 if small else int64) for each in (index, limit)))
    if min(lower(index), lower(limit)) < 0:
        value = at_least(value, 0)
    return Computed(value, min(upper(index), upper(limit))).index
