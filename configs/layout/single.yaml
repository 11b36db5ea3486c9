ep: 1
tp: 1
pp: 1
