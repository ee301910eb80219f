//! Networks on which PyTorch and NCCL fail by themselves.
