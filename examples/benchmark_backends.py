"""`spconv-gs benchmark backends`, as a script."""

from spconv_gs.benchmarks.backends import main

if __name__ == "__main__":
    main()
