"""From a data file to its rows. Values stay as they were written: `007`, `NA` and `1.50` remain text."""
