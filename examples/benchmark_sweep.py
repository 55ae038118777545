"""`spconv-gs benchmark sweep`, as a script."""

from spconv_gs.benchmarks.sweep import main

if __name__ == "__main__":
    main()
