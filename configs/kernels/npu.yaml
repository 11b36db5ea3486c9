backend: npu
