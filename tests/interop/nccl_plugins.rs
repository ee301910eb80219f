//! The real NCCL, with the env plugin and the net plugin.
