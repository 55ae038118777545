"""What `import spconv` finds in a child of a process that called `install`. It replaces itself."""

from spconv_gs.compat import install

install()
