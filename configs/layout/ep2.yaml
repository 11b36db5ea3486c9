ep: 2
