"""`spconv-gs benchmark predict`, as a script."""

from spconv_gs.benchmarks.predict import main

if __name__ == "__main__":
    main()
