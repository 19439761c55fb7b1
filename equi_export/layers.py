"""The counterpart of `cuequivariance_torch.layers`: larger layers, with the same arguments and weights as there."""

from equi_export.nn.batch_norm import BatchNorm
from equi_export.nn.dense_convolution import FullyConnectedTensorProductConv

__all__ = ["BatchNorm", "FullyConnectedTensorProductConv"]
