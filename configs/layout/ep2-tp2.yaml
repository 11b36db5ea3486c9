ep: 2
tp: 2
