"""How spconv was built."""

CPU_ONLY_BUILD = False
HAS_BOOST = False
