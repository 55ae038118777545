"""What a child of a process that called `install` finds under this name. It replaces itself."""

from spconv_gs.compat.aliasing import replace_stand_in

replace_stand_in(__name__)
