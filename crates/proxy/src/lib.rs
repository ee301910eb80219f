//! A connection manager for collective libraries that no peer can wedge.
