"""One module for each `tileweave` command."""
