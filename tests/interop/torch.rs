//! Unmodified PyTorch jobs across hosts, through each way in.
