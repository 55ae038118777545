"""`spconv-gs benchmark baseline`, as a script."""

from spconv_gs.benchmarks.baseline import main

if __name__ == "__main__":
    main()
