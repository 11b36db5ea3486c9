"""`tileweave bench moe` and `bench fp8`: the expert FFN beside its peers."""
