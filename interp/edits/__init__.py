"""Edits: changes to a model's activations, written as values for `interp.sweep` and `interp.generate`.

An `At` says where, and an edit says what the activation there becomes. A variant is one edit, or a list of them.

>>> from interp.edits import At, Scale, Zero
>>> variant = [Zero("1.1"), Scale(At("relations", layer=0, units=1, positions="final"), 2.0)]
>>> variant[0] == Zero(At("z", 1, 1))
True
"""

from interp.edits.kinds import Add, Apply, Block, Edit, Mean, Noise, Patch, Project, Restore, Scale, Set, Zero
from interp.edits.kinds import Variant as Variant
from interp.edits.parsing import Each as Each
from interp.edits.parsing import as_edits as as_edits
from interp.edits.parsing import each
from interp.edits.parsing import parse_variant as parse_variant
from interp.edits.places import At
from interp.edits.places import AtLike as AtLike
from interp.edits.settings import Learn

__all__ = [
    "Add",
    "Apply",
    "At",
    "Block",
    "Edit",
    "Learn",
    "Mean",
    "Noise",
    "Patch",
    "Project",
    "Restore",
    "Scale",
    "Set",
    "Zero",
    "each",
]
