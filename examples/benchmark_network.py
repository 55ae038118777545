"""`spconv-gs benchmark network`, as a script."""

from spconv_gs.benchmarks.network import main

if __name__ == "__main__":
    main()
