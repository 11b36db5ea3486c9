"""DeepSeek-V4's hyper-connections, which are the classic boundary."""

from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from tileweave_transformers.hyper_connections import DecoderLayer, HyperConnection


class DeepseekV4HyperConnection(HyperConnection, stock.DeepseekV4HyperConnection):
    norm_kind = stock.DeepseekV4UnweightedRMSNorm


class DeepseekV4DecoderLayer(DecoderLayer, stock.DeepseekV4DecoderLayer):
    connection_kind, norm_kind = DeepseekV4HyperConnection, stock.DeepseekV4RMSNorm
