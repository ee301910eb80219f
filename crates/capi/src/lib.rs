//! The C interface of rankwire.
