//! `rankwire run` around the real NCCL, and under real launchers.
