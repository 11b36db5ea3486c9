"""`tileweave bench mhc`: the mHC boundary beside its peers."""
