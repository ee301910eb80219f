//! Launchers' variables as sites really set them, and who gets in by default.
