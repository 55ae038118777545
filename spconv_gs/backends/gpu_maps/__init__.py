"""The map builders that the GPU back ends share: hash tables, and the tile and pair views of a table."""
