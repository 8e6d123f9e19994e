use super::pickle;

#[test]
fn a_pickle_that_calls_anything_else_is_refused_by_name() {
    for pickle in [&b"\x80\x02cos\nsystem\nX\x02\0\0\0id\x85R."[..], b"\x80\x04\x8c\x02os\x8c\x06system\x93."] {
        assert!(pickle::read(pickle).unwrap_err().contains("would call `os.system`"));
    }
}

#[test]
fn deep_and_doubling_objects_cost_no_more_than_their_bytes() {
    let deep = [&b"})"[..], &b"\x85".repeat(500_000), b"b."].concat();
    let doubling = [&b"})q\0"[..], &b"h\0\x86q\0".repeat(100_000), b"b."].concat();
    assert!([deep, doubling].iter().all(|pickle| pickle::read(pickle).unwrap().is_empty()));
}
