# Expert parallelism over the accelerators present, or over two ranks on a CPU.
tp: 1
pp: 1
