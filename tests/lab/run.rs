//! The survey, and `rankwire run`.
