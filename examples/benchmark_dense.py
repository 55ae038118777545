"""`spconv-gs benchmark dense`, as a script."""

from spconv_gs.benchmarks.dense import main

if __name__ == "__main__":
    main()
