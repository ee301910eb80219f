//! Picks the network interface and address for a job, and says why.
