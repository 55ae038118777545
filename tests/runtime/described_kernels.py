"""The recorder, with a description of each Triton kernel in the place of its code. The interpreter then runs those."""

import json

from spconv_gs.backends.jit import binaries
from spconv_gs.backends.launcher import ABSENT, Binary
from spconv_gs.exporting.gpu import recorder


def described(variant):
    codes = "".join("P" if kind[0] == "*" else binaries._CODES[kind] for kind in variant._types().values())
    source, dtypes = variant.function.fn, [dtype and str(dtype).removeprefix("torch.") for dtype in variant.dtypes]
    facts = source.__module__, source.__name__, dtypes, list(variant.constants.items()), [], codes
    return Binary(f"{len(codes.replace(ABSENT, ''))} {json.dumps(facts)}".encode(), "described", 128, 0, codes)


if __name__ == "__main__":
    binaries.Variant.binary, binaries.Variant.expect = described, lambda variant: None
    recorder.main()
