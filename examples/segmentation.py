"""`spconv-gs segmentation`, as a script. Its source is in spconv_gs/segmentation."""

from spconv_gs.segmentation.cli import main

if __name__ == "__main__":
    main()
