"""One algorithm a file, each written for one problem and a flat vector."""
