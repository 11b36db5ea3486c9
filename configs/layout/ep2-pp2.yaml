ep: 2
pp: 2
