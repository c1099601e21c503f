"""Model families, and the layers that they are built from. docs/adding-a-model.md is the guide.

Importing this package loads no framework, so a plugin's entry module may use it.
"""

from fd_backends.models.family import ModelFamily
from fd_backends.models.layers.attention import Attention
from fd_backends.models.layers.base import CacheSpec, Device, Layer, StateSpec, Step
from fd_backends.models.layers.decoder import Decoder, DecoderLayer
from fd_backends.models.layers.delta_net import GatedDeltaNet
from fd_backends.models.layers.embedding import Embedding
from fd_backends.models.layers.experts import MixtureOfExperts
from fd_backends.models.layers.latent_attention import LatentAttention
from fd_backends.models.layers.linear import Linear
from fd_backends.models.layers.mlp import GatedMLP
from fd_backends.models.layers.mlp_beside_experts import MLPBesideExperts
from fd_backends.models.layers.norm import GroupedRMSNorm, RMSNorm, ShardedRMSNorm
from fd_backends.models.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from fd_backends.models.layers.rotary import Rotary
from fd_backends.models.layers.router import Router
from fd_backends.models.weights import Location, Section, TensorSpec, WeightSpec

__all__ = [
    "Attention",
    "CacheSpec",
    "Decoder",
    "DecoderLayer",
    "Device",
    "Embedding",
    "GatedDeltaNet",
    "GatedMLP",
    "GroupedRMSNorm",
    "LatentAttention",
    "Layer",
    "Linear",
    "Location",
    "MLPBesideExperts",
    "MixtureOfExperts",
    "ModelFamily",
    "PerLayerEmbedding",
    "PerLayerInput",
    "RMSNorm",
    "Rotary",
    "Router",
    "Section",
    "ShardedRMSNorm",
    "StateSpec",
    "Step",
    "TensorSpec",
    "WeightSpec",
]
