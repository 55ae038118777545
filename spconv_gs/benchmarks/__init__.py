"""`spconv-gs benchmark`: a module for each benchmark, and the parts that they share."""
