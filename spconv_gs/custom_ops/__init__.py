"""The engine as torch.library operators, for torch.compile and torch.export. Eager calls bypass them.

A grid is its coordinates here, and each operator is a pure function of its arguments. Maps are only cached.
"""
