//! The rankwire command: a preflight for a cluster's bootstrap network.
