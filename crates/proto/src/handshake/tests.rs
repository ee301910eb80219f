use super::*;
#[test]
fn the_default_magic_is_not_nccls() {
    assert_ne!(DEFAULT_MAGIC, NCCL_MAGIC);
}
