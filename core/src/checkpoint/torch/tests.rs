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

#[test]
fn a_key_that_is_set_many_times_is_listed_once_with_its_last_tensor() {
    let tensor = |offset: &[u8]| {
        let storage = b"(\x8c\x07storagectorch\nFloatStorage\n\x8c\x010tQ";
        [&b"ctorch._utils\n_rebuild_tensor_v2\n("[..], storage, b"K", offset, b"))tR"].concat()
    };
    let again = b"h\0h\x01s".repeat(100_000);
    let pickle = [&b"}\x8c\x01wq\0"[..], &tensor(b"\x01"), b"q\x01s", &again, b"h\0", &tensor(b"\x02"), b"s."].concat();
    let listed = pickle::read(&pickle).unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|(name, view)| (*name, view.offset))), [("w", 2)]);
}
